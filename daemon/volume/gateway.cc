#include "daemon/volume/gateway.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 500ms;
// Counted in ticks, so that a pause of this process does not look like one of the disk.
constexpr int kTicksUntilCutOff = 4;
constexpr int kTicksUntilCutOffInTakeover = 20;  // That waits for the cluster's monitors.
constexpr Duration kSilenceOfTheDead = 3s;
constexpr Duration kDrainRecheck = 20ms;

Denial unreachable() {
  return {Denial::Kind::unavailable, "the server cannot reach its disk; see its log"};
}

}  // namespace

std::optional<StateRecord> SharedRecord::load(const std::string& /*name*/) {
  return arbiter->look().record;
}

void SharedRecord::save(const std::string& /*name*/, const StateRecord& record) {
  if (!arbiter->save(record))
    throw Error(kNotServedHere, "cannot store its claims", "another gateway has taken over");
}

void SharedRecord::remove(const std::string& /*name*/) {
  throw Error(EOPNOTSUPP, "cannot remove claims that several gateways share");
}

Gateway::Gateway(Claims& claims, const SharedRecord& record, Setup setup)
    : claims_(claims),
      loop_(claims.loop()),
      arbiter_(record.arbiter),
      disk_id_(std::move(setup.disk_id)),
      storage_id_(std::move(setup.storage_id)),
      is_cut_off_(setup.is_cut_off),
      on_cut_off_(std::move(setup.on_cut_off)),
      role_(setup.has_term ? Role::serving : Role::standby),
      latest_host_(setup.has_term ? local_hostname() : ""),
      tick_(loop_, [this] { tick(); }),
      go_on_(loop_, [this] { go_on(); }),
      calls_(loop_, record.helpers()) {
  tick_.start({});
}

void Gateway::acquire(ClaimRequest request, Claims::Answer answer) {
  if (is_cut_off_) return answer({unreachable()});
  waiters_.push_back({std::move(request), std::move(answer)});
  go_on();
}

std::shared_ptr<void> Gateway::hold_term(Claims::Answer answer) {
  waiters_.push_back(
      {{.claimant = {loop_.random_uuid()}, .transient = true}, std::move(answer), true});
  is_cut_off_ ? refuse_waiters(unreachable()) : go_on();
  return holds_;
}

// One call runs at a time. `receive` gets its result, and null or why it failed.
template <class Call, class Receive>
void Gateway::ask(const Call& call, const Receive& receive) {
  silent_ticks_ = 0;
  asked_at_ = loop_.now();
  for (Waiter& waiter : waiters_) waiter.is_due = true;
  calls_.fetch([arbiter = arbiter_, call] { return call(*arbiter); },
               [this, receive](const auto& result, const Error* error) {
                 receive(result, error);
                 const auto is_new = [](const Waiter& waiter) { return !waiter.is_due; };
                 if (std::ranges::any_of(waiters_, is_new)) go_on();
               });
}

void Gateway::tick() {
  tick_.start(kTick);
  // A writer cannot come back while we refuse all opens.
  if (is_serving() && !problem_.empty()) claims_.prolong_grace();
  if (calls_.is_idle() && role_ != Role::stepping_down) return go_on();
  const std::uint64_t completions = arbiter_->completions();
  silent_ticks_ =
      std::exchange(completions_seen_, completions) != completions ? 0 : silent_ticks_ + 1;
  if (silent_ticks_ ==
      (role_ == Role::taking_over ? kTicksUntilCutOffInTakeover : kTicksUntilCutOff))
    set_cut_off("its cluster does not answer; check the network and 'ceph status'");
}

void Gateway::go_on() {
  if (!calls_.is_idle()) return;
  if (role_ == Role::standby) return look();
  if (role_ == Role::serving) return beat();
  // A view of the old term must not live to write in the next.
  if (claims_.has_attached_writers() || claims_.is_storing()) return go_on_.start(kDrainRecheck);
  ask(
      [](Arbiter& arbiter) {
        arbiter.end_term();
        return true;
      },
      [this](bool, const Error*) {
        role_ = Role::standby;
        go_on();
      });
}

void Gateway::on_disk_reached() {
  checked_at_ = asked_at_;
  is_cut_off_ = false;
  problem_.clear();
}

bool Gateway::has_rechecked_size(std::uint64_t size) {
  if (std::exchange(doubted_size_, size) != size) doubted_at_ = loop_.now();
  return checked_at_ > doubted_at_;
}

// Standing by.

void Gateway::look() {
  ask([](Arbiter& arbiter) { return arbiter.look(); },
      [this](const Arbiter::Standing& standing, const Error* error) {
        if (error != nullptr) return set_cut_off(error->what());
        try {
          on_look(standing);
        } catch (const Error& damage) {
          set_cut_off(damage.what());
        }
      });
}

void Gateway::on_look(const Arbiter::Standing& standing) {
  if (const auto placement = standing.record ? Placement::from(*standing.record) : Placement();
      placement.is_known() && placement.storage_id != storage_id_) {
    throw Error(ESTALE, "it is only a copy", "the disk is on " + printable(placement.place),
                "remove this export, and export that");
  }
  const std::pair seen(standing.version, standing.beats);
  const bool has_changed = std::exchange(last_seen_, seen) != seen && heard_at_;
  if (has_changed) ++changes_seen_;
  // While we could not reach the disk, the serving gateway may not have been able to either.
  const bool was_held_up = is_cut_off_ || loop_.now() - asked_at_ > 2 * kTick;
  if (has_changed || !heard_at_ || was_held_up) heard_at_ = loop_.now();
  // Only until the question: the answer may have lain here for long.
  const Duration silence = std::max(asked_at_ - *heard_at_, Duration::zero());
  const TimePoint heard_at = loop_.now() - silence;
  latest_host_ = standing.gateway;
  sees_writer_elsewhere_ = standing.record && silence < kSilenceOfTheDead &&
                           ClaimAccounts::lists_others_as_attached(*standing.record, {});
  claims_.follow(standing.record, heard_at);
  on_disk_reached();

  bool may_take_over = false;
  std::vector<std::pair<Claims::Answer, Denial>> refusals;
  waiters_.remove_if([&](Waiter& waiter) {
    auto refusal = waiter.is_due ? judge(waiter, standing, silence, may_take_over) : std::nullopt;
    if (refusal) refusals.emplace_back(std::move(waiter.answer), std::move(*refusal));
    return refusal.has_value();
  });
  if (may_take_over) take_over(standing, heard_at);
  for (const auto& [answer, refusal] : refusals) answer({refusal});
}

// Writers that may be at work together must all use one gateway, or they would depose each other's.
// So while others are attached, the waiter stays until their gateway proves to be alive or dead.
std::optional<Denial> Gateway::judge(Waiter& waiter, const Arbiter::Standing& standing,
                                     Duration silence, bool& may_take_over) {
  if (auto refusal = claims_.objection(waiter.request); refusal && !waiter.wants_only_term)
    return refusal;
  if (!standing.record || silence >= kSilenceOfTheDead ||
      !ClaimAccounts::lists_others_as_attached(*standing.record, waiter.request.claimant.owner)) {
    may_take_over = true;
    return std::nullopt;
  }
  if (!waiter.changes_at_first) waiter.changes_at_first = changes_seen_;
  // The first change may be from before the waiter came.
  if (changes_seen_ < *waiter.changes_at_first + 2) return std::nullopt;
  const bool is_final =
      waiter.request.transient || (waiter.request.is_host && !waiter.request.shared);
  return Denial{is_final ? Denial::Kind::held_by_another : Denial::Kind::try_again,
                fmt::format("another writer has it open through the gateway on {}",
                            printable(standing.gateway))};
}

// Taking over.

void Gateway::take_over(const Arbiter::Standing& standing, TimePoint heard_at) {
  role_ = Role::taking_over;
  ask([version = standing.version](Arbiter& arbiter) { return arbiter.begin_term(version); },
      [=, this](bool has_begun, const Error* error) {
        if (!has_begun || waiters_.empty()) return give_up_taking_over(error);
        finish_taking_over(standing, heard_at);
      });
}

void Gateway::finish_taking_over(const Arbiter::Standing& standing, TimePoint heard_at) {
  ask([](Arbiter& arbiter) { return arbiter.fence_others(); },
      [=, this](bool was_bypassed, const Error* error) {
        if (error != nullptr) return give_up_taking_over(error);
        log::info("disk {}: this gateway serves it now", disk_id_);
        role_ = Role::serving;
        ++terms_;
        latest_host_ = local_hostname();
        claims_.take_over(standing.record, heard_at);
        if (was_bypassed) claims_.note_rewrite();
        beat();
      });
}

// Without an error, another gateway was quicker, and the waiters are judged afresh.
void Gateway::give_up_taking_over(const Error* error) {
  step_down();
  if (error == nullptr) return;
  log::warning("{}", error->what());
  refuse_waiters({Denial::Kind::try_again,
                  error->code() == EBUSY
                      ? "a Ceph client other than farblkd has its lock; see the server's log"
                      : fmt::format("the server cannot take it over ({}); see its log",
                                    errno_text(error->code()))});
}

// Serving.

// A waiter needs one too. Until it succeeds, our claims may be older than another gateway's.
void Gateway::beat() {
  ask([](Arbiter& arbiter) { return arbiter.beat(); },
      [this](bool is_ours, const Error* error) {
        if (error != nullptr) {
          problem_ = error->what();
          return refuse_waiters(unreachable());
        }
        if (!is_ours) {
          log::warning("disk {}: this gateway has been deposed, and stands by", disk_id_);
          return step_down();
        }
        on_disk_reached();
        // With the lock free, the next gateway has nobody to fence.
        if (waiters_.empty() && claims_.is_at_rest() && holds_.use_count() == 1) return step_down();
        while (!waiters_.empty() && waiters_.front().is_due) {
          Waiter waiter = std::move(waiters_.front());
          waiters_.pop_front();
          waiter.wants_only_term
              ? waiter.answer({})
              : claims_.acquire(std::move(waiter.request), std::move(waiter.answer));
        }
      });
}

void Gateway::step_down() {
  role_ = Role::stepping_down;
  sees_writer_elsewhere_ = true;
  heard_at_.reset();
  silent_ticks_ = 0;
  claims_.stand_down();
  go_on();
}

void Gateway::set_cut_off(std::string problem) {
  problem_ = std::move(problem);
  if (is_cut_off_.exchange(true)) return;
  refuse_waiters(unreachable());
  claims_.refuse_waiters(unreachable());
  if (on_cut_off_) on_cut_off_();
}

void Gateway::refuse_waiters(const Denial& denial) {
  for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.answer({denial});
}

}  // namespace farblk
