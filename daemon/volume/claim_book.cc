#include "daemon/volume/claim_book.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace farblk {

std::string describe_claimant(const Claimant& claimant) {
  return fmt::format("host {}, address {}, session {}",
                     claimant.hostname.empty() ? "unknown" : claimant.hostname, claimant.address,
                     claimant.session);
}

const ClaimBook::Writer* ClaimBook::find(const Uuid& owner) const {
  const auto found = std::ranges::find_if(
      accounts_.writers, [&](const Writer& writer) { return writer.claimant.owner == owner; });
  return found == accounts_.writers.end() ? nullptr : &*found;
}

ClaimBook::Writer* ClaimBook::find(const Uuid& owner) {
  return const_cast<Writer*>(std::as_const(*this).find(owner));
}

std::optional<Denial> ClaimBook::objection(const ClaimRequest& request) const {
  if (request.rolls_back_to.empty() && !accounts_.rolling_back_to.empty())
    return Denial{Denial::Kind::unavailable, std::string(kAwaitsRollback)};
  if (request.only_finishes_rollback && accounts_.rolling_back_to != request.rolls_back_to)
    return Denial{Denial::Kind::cannot_resume, "the rollback has been finished meanwhile"};
  if (request.is_host) {
    if (request.has_gone()) return Denial{Denial::Kind::try_again, "it has gone"};
    if (request.rollbacks != accounts_.rollbacks)
      return Denial{Denial::Kind::cannot_resume, "the disk has been rolled back to a snapshot"};
    if (auto refusal = accounts_.hosts.objection_to_writing(request.claimant.owner)) return refusal;
  }
  const Writer* own = find(request.claimant.owner);
  if (own != nullptr && own->claimant.run > request.claimant.run) {
    return Denial{Denial::Kind::cannot_resume, "a later start of this mapping has taken over (" +
                                                   describe_claimant(own->claimant) + ")"};
  }
  if (own != nullptr && own->revoked) own = nullptr;
  const Writer* rival = rival_of(own, request.shared);

  const std::uint64_t mapping = request.claimant.kernel_mapping;
  const bool kernel_returns =
      mapping != 0 && own != nullptr && own->claimant.kernel_mapping == mapping;
  const auto generation = kernel_returns ? own->generation : request.generation;
  if (std::ranges::count(accounts_.dismissed, mapping) != 0 ||
      (generation && !may_resume(request, *generation, own))) {
    return Denial{Denial::Kind::cannot_resume,
                  rival != nullptr ? "it has had another writer meanwhile (" +
                                         describe_claimant(rival->claimant) + ")"
                                   : std::string("it has had another writer") +
                                         (accounts_.rollbacks != 0 ? " or a rollback" : "") +
                                         " meanwhile, or its claim was released"};
  }
  if (request.replays && !is_sole_writer(own)) {
    return Denial{Denial::Kind::cannot_resume,
                  "writes that were not flushed may be lost, and are not sent again, since "
                  "another writer has joined for a migration"};
  }
  if (request.migration && rival != nullptr) {
    if (auto refusal = objection_to_migration(generation ? own : nullptr, *rival)) return refusal;
  }
  if (rival == nullptr || !holds(*rival) || may_join(request, own, *rival) ||
      comes_back_anew(request)) {
    return std::nullopt;
  }
  std::string reason =
      fmt::format("it is held by {} ({})",
                  rival->shared ? "a writer that shares it under another name" : "another writer",
                  describe_claimant(rival->claimant));
  if (rival->ticket == 0) {
    const auto left = std::chrono::ceil<std::chrono::seconds>(rival->held_until - clock_->now());
    reason += fmt::format(", which has lost its session and has {} s to return", left.count());
  }
  return Denial{Denial::Kind::held_by_another, reason};
}

// A target goes on where its source left off, so the disk must have all the source's writes.
std::optional<Denial> ClaimBook::objection_to_migration(const Writer* resumer,
                                                        const Writer& rival) const {
  if (rival.is_replaying && rival.ticket != 0)
    return Denial{Denial::Kind::try_again, "its writer is sending lost writes again"};
  if (!rival.has_lost_writes || (resumer != nullptr && resumer->generation < rival.generation))
    return std::nullopt;
  if (holds(rival))
    return Denial{Denial::Kind::try_again, "its writer has yet to send lost writes again"};
  if (resumer == nullptr) return std::nullopt;
  return Denial{Denial::Kind::cannot_resume, "writes of the migration's source may be lost (" +
                                                 describe_claimant(rival.claimant) + ")"};
}

// Another writer that does not share with this one: one that holds the disk, if any does.
const ClaimBook::Writer* ClaimBook::rival_of(const Writer* own, bool shared) const {
  const Writer* rival = nullptr;
  for (const Writer& writer : accounts_.writers) {
    if (&writer == own || writer.revoked || (shared && writer.shared)) continue;
    if (rival == nullptr || holds(writer)) rival = &writer;
  }
  return rival;
}

bool ClaimBook::may_resume(const ClaimRequest& request, std::uint64_t generation,
                           const Writer* own) const {
  if (request.shared && accounts_.shared_generation == generation) return true;
  if (own == nullptr || own->generation != generation || own->shared) return false;
  const Writer* rival = rival_of(own, false);
  if (holds(*own) || rival == nullptr || own->alone_at == accounts_.last_generation) return true;
  // A migration expects writes from its source, which is older than it. Any newer writer would have
  // taken it out of the book.
  return request.migration && rival->generation < generation;
}

// Since it was last alone with all flushed.
bool ClaimBook::has_had_partner(const Writer& writer) const {
  return !writer.shared && !writer.transient &&
         std::max(writer.generation, writer.alone_at) != accounts_.last_generation;
}

bool ClaimBook::is_sole_writer(const Writer* own) const {
  if (own == nullptr || own->shared || has_had_partner(*own)) return false;
  const Writer* rival = rival_of(own, false);
  return rival == nullptr || !holds(*rival);
}

bool ClaimBook::may_join(const ClaimRequest& request, const Writer* own,
                         const Writer& rival) const {
  if (request.shared || rival.shared) return false;
  if (own != nullptr && holds(*own)) return true;  // The two are migrating already.
  const auto other_holders = std::ranges::count_if(accounts_.writers, [&](const Writer& writer) {
    return &writer != own && !writer.revoked && holds(writer);
  });
  const bool is_its_source = own != nullptr && rival.generation < own->generation;
  return request.migration && other_holders == 1 && (!request.has_written || is_its_source);
}

// The claim was kept for its connection, but that has not outlasted the restart after all.
bool ClaimBook::comes_back_anew(const ClaimRequest& request) const {
  if (!request.transient || accounts_.writers.size() != 1) return false;
  const Writer& writer = accounts_.writers.front();
  const Claimant& now = request.claimant;
  return writer.ticket == 0 && writer.claimant.run == 0 && writer.claimant.kernel_mapping == 0 &&
         writer.claimant.address == now.address && writer.claimant.session == now.session;
}

// A farblk client that has lost its place is refused because of its generation. A kernel client
// sends none, so we have to remember its mapping instead.
void ClaimBook::dismiss(const Writer& writer) {
  constexpr std::size_t kRemembered = 64;
  const std::uint64_t mapping = writer.claimant.kernel_mapping;
  if (mapping == 0 || std::ranges::count(accounts_.dismissed, mapping) != 0) return;
  if (accounts_.dismissed.size() >= kRemembered)
    accounts_.dismissed.erase(accounts_.dismissed.begin());
  accounts_.dismissed.push_back(mapping);
}

void ClaimBook::dismiss_where(const std::function<bool(const Writer&)>& condition) {
  for (const Writer& writer : accounts_.writers) {
    if (!condition(writer)) continue;
    dismiss(writer);
    accounts_.hosts.overtake(writer.claimant.owner);
  }
  std::erase_if(accounts_.writers, condition);
}

bool ClaimBook::evict_predecessors(const Uuid& owner,
                                   const std::function<void(std::function<void()>)>& evict) {
  bool must_wait = false;
  for (Writer& writer : accounts_.writers) {
    if (writer.ticket == 0 || (writer.claimant.owner != owner && !writer.revoked)) continue;
    must_wait = true;
    if (writer.evict) evict(std::exchange(writer.evict, nullptr));
  }
  return must_wait;
}

ClaimResult ClaimBook::grant(const ClaimRequest& request, bool is_clean) {
  const Uuid owner = request.claimant.owner;
  if (!request.rolls_back_to.empty()) {
    accounts_.rolling_back_to = request.rolls_back_to;
    ++accounts_.rollbacks;
  }
  bool inherits_writes = false;
  for (Writer& writer : accounts_.writers) {
    writer.is_flushed |= is_clean;
    inherits_writes |= request.migration && writer.claimant.owner != owner && !writer.is_flushed;
  }
  const bool is_new_writer = find(owner) == nullptr || !holds(*find(owner));
  if (is_new_writer) {
    // Whoever is away now cannot know what this one writes, and so may not resume.
    dismiss_where(
        [&](const Writer& writer) { return writer.ticket == 0 && writer.claimant.owner != owner; });
  }
  // No host from before can name the disk any more: see DiskKey.
  if (!request.rolls_back_to.empty()) accounts_.hosts = {};
  if (request.is_host) {
    accounts_.hosts.enter(
        {owner, request.claimant.hostname, request.claimant.address, /*has_written=*/true});
  }
  Writer* own = find(owner);
  if (own == nullptr) own = &accounts_.writers.emplace_back();
  if (own->claimant.kernel_mapping != request.claimant.kernel_mapping) dismiss(*own);
  own->shared = request.shared;
  own->transient = request.transient || request.shared;
  if (request.shared) {
    if (!accounts_.shared_generation) accounts_.shared_generation = ++accounts_.last_generation;
    own->generation = *accounts_.shared_generation;
  } else {
    accounts_.shared_generation.reset();
    if (own->generation == 0 && !own->transient) own->generation = ++accounts_.last_generation;
  }
  const Writer* rival = rival_of(own, request.shared);
  const bool has_partner = rival != nullptr && holds(*rival);
  if (has_partner) {
    for (Writer& writer : accounts_.writers) writer.alone_at = 0;
  } else if (has_had_partner(*own) ? request.has_flushed_all : rival != nullptr) {
    own->alone_at = accounts_.last_generation;
  }
  own->owes_flush = !has_partner && has_had_partner(*own);
  const bool writes_through = request.settle && (has_partner || own->owes_flush);
  const bool had_lost_writes = own->has_lost_writes;
  own->has_lost_writes &= request.replays;
  own->is_durable = request.is_durable && request.has_flushed_all;
  own->is_flushed = writes_through || own->is_durable;
  own->is_replaying = request.replays;
  own->can_reopen = request.can_reopen && !own->is_durable;
  own->is_reopening = own->has_given_up = false;
  own->claimant = request.claimant;
  own->ticket = ++last_ticket_;
  own->evict = request.evict;
  own->withdraw = request.withdraw;
  return {.ticket = own->ticket,
          .generation = own->generation,
          .is_sole_writer = is_sole_writer(own),
          .writes_through = writes_through,
          .inherits_writes = inherits_writes,
          .is_new_writer = is_new_writer,
          .had_lost_writes = had_lost_writes};
}

bool ClaimBook::detach(std::uint64_t ticket, bool given_up) {
  const auto writer = std::ranges::find(accounts_.writers, ticket, &Writer::ticket);
  if (ticket == 0 || writer == accounts_.writers.end()) return false;
  // Those whose claim ran out while this one could write have lost their place. But not because we
  // have made it reopen: the target of a migration may be in an outage, with the guest on it.
  const Uuid owner = writer->claimant.owner;
  if (!writer->is_reopening || given_up)
    dismiss_where([&](const Writer& other) { return !holds(other); });

  Writer& leaver = *find(owner);
  leaver.ticket = 0;
  leaver.evict = leaver.withdraw = nullptr;
  if (given_up) leaver.claimant.kernel_mapping = 0;  // It may be mapped anew in the same session.
  leaver.is_flushed |= given_up;
  leaver.has_given_up = given_up;
  accounts_.may_have_sharers_away |= leaver.shared && !given_up;
  leaver.held_until = given_up ? TimePoint::min() : clock_->now() + grace_;
  // A sole writer that gave up stays on record, so that it can resume if nobody else comes.
  if (leaver.transient || leaver.revoked || (given_up && accounts_.writers.size() > 1)) {
    accounts_.writers.erase(accounts_.writers.begin() + (&leaver - accounts_.writers.data()));
  }
  return true;
}

std::optional<std::uint64_t> ClaimBook::make_lasting(std::uint64_t ticket) {
  const auto writer = std::ranges::find(accounts_.writers, ticket, &Writer::ticket);
  if (writer == accounts_.writers.end() || writer->revoked) return std::nullopt;
  if (!writer->shared && std::exchange(writer->transient, false))
    writer->generation = ++accounts_.last_generation;
  return writer->generation;
}

TimePoint ClaimBook::next_end_of_grace() const {
  TimePoint next = TimePoint::max();
  for (const Writer& writer : accounts_.writers) {
    if (writer.ticket == 0 && holds(writer)) next = std::min(next, writer.held_until);
  }
  return next;
}

void ClaimBook::release_all() {
  dismiss_where([](const Writer& writer) { return writer.ticket == 0; });
  for (Writer& writer : accounts_.writers) {
    writer.revoked = true;
    dismiss(writer);
  }
  accounts_.shared_generation.reset();
  accounts_.hosts.overtake_writers();
}

void ClaimBook::forget_host(const Uuid& owner) {
  if (const Writer* own = find(owner); own != nullptr && own->ticket != 0) return;
  accounts_.hosts.forget(owner);
  std::erase_if(accounts_.writers, [&](const Writer& one) { return one.claimant.owner == owner; });
}

std::vector<std::function<void()>> ClaimBook::withdraw_all() {
  std::vector<std::function<void()>> callbacks;
  for (Writer& writer : accounts_.writers) {
    if (auto evict = std::exchange(writer.evict, nullptr))
      callbacks.push_back(writer.withdraw ? writer.withdraw : std::move(evict));
  }
  return callbacks;
}

void ClaimBook::renew_grace() {
  for (Writer& writer : accounts_.writers) {
    if (writer.held_until != TimePoint::min()) writer.held_until = clock_->now() + grace_;
  }
}

void ClaimBook::prolong_grace() {
  for (Writer& writer : accounts_.writers) {
    if (holds(writer)) writer.held_until = clock_->now() + grace_;
  }
}

void ClaimBook::note_flush(std::uint64_t ticket) {
  const auto writer = std::ranges::find(accounts_.writers, ticket, &Writer::ticket);
  if (writer != accounts_.writers.end())
    writer->is_replaying = writer->has_lost_writes = writer->owes_flush = false;
}

void ClaimBook::note_loss_of_cache() {
  // A kernel client keeps no copies, and cannot be told.
  for (Writer& writer : accounts_.writers)
    writer.has_lost_writes |= !writer.is_flushed && writer.claimant.run != 0;
  accounts_.hosts.note_loss_of_cache();
}

// Any other writer is made to reopen when its partner has gone, and grant() notes it then.
void ClaimBook::note_lone_writers() {
  for (Writer& writer : accounts_.writers) {
    if (writer.ticket == 0 || !writer.is_durable || writer.shared) continue;
    const Writer* rival = rival_of(&writer, false);
    if (rival != nullptr && !holds(*rival)) writer.alone_at = accounts_.last_generation;
  }
}

std::optional<LostWriter> ClaimBook::lost_writer() const {
  const bool is_in_use = std::ranges::any_of(
      accounts_.writers, [](const Writer& writer) { return writer.ticket != 0; });
  for (const Writer& writer : accounts_.writers) {
    const bool lacks_writes = writer.has_lost_writes || (writer.is_replaying && writer.ticket != 0);
    if (lacks_writes && !writer.revoked && (holds(writer) || !is_in_use))
      return LostWriter{writer.claimant, holds(writer)};
  }
  return std::nullopt;
}

bool ClaimBook::needs_write_through() const {
  const auto writes_alone = [this](const Writer& writer) {
    return !writer.shared && holds(writer);
  };
  return std::ranges::count_if(accounts_.writers, writes_alone) > 1 ||
         std::ranges::any_of(accounts_.writers, &Writer::owes_flush);
}

bool ClaimBook::reopen_writers(const std::function<void(std::function<void()>)>& reopen) {
  bool has_any = false;
  for (Writer& writer : accounts_.writers) {
    if (writer.ticket == 0 || !writer.can_reopen) continue;
    has_any = true;
    if (!std::exchange(writer.is_reopening, true)) reopen(writer.withdraw);
  }
  return has_any;
}

bool ClaimBook::expects_anyone() const {
  const auto may_return = [](const Writer& one) {
    return !one.has_given_up || one.has_lost_writes;
  };
  return std::ranges::any_of(accounts_.writers, may_return) || !accounts_.dismissed.empty() ||
         !accounts_.hosts.all().empty() || !accounts_.rolling_back_to.empty() ||
         (accounts_.may_have_sharers_away && accounts_.shared_generation);
}

std::vector<ClaimInfo> ClaimBook::holders() const {
  std::vector<ClaimInfo> infos;
  for (const Writer& writer : accounts_.writers) {
    if (holds(writer)) infos.push_back({writer.claimant, writer.generation, writer.ticket != 0});
  }
  return infos;
}

}  // namespace farblk
