#include "daemon/exports/host_tenure.h"

#include <algorithm>

#include "core/log.h"
#include "core/system.h"

namespace farblk {
namespace {

constexpr std::chrono::milliseconds kTenureTick{500};

}  // namespace

DiskKey key_of(Volume& volume) {
  constexpr std::uint32_t kSmallestSector = 512;
  const std::uint32_t sector = std::max(volume.geometry().block_size, kSmallestSector);
  return {crc64(bytes_of(fmt::format("{} {}", sector, volume.id()))), volume.claims().rollbacks()};
}

HostTenure::HostTenure(Standstills& standstills, Setup setup)
    : standstills_(standstills),
      setup_(std::move(setup)),
      volume_(*setup_.exported->volume),
      claims_(volume_.claims()),
      tick_(claims_.loop(), [this] { tick(); }),
      seek_again_(claims_.loop(), [this] { seek_permit(); }) {
  if (setup_.holder)
    seat_ = claims_.host_seats().insert(claims_.host_seats().end(), {owner(), setup_.intent.path});
  tick_.start({});
}

HostTenure::~HostTenure() {
  stop_keeping();
  give_up_seat();
}

// Its first write may be waiting when an outage begins, so it is remembered from the start. But a
// gateway that stands by cannot store, and so would not be able to forget it again.
void HostTenure::enter_in_record(const Done& stored) {
  const bool has_room =
      claims_.hosts().find(owner()) != nullptr || !claims_.hosts().objection_to_writing(owner());
  if (!setup_.holder || volume_.has_other_servers() || !has_room) return stored(nullptr);
  const Claimant& claimant = setup_.request.claimant;
  const HostBook::Host host{.owner = owner(),
                            .name = claimant.hostname,
                            .address = claimant.address,
                            .paths = {setup_.intent.path}};
  claims_.change_hosts([&](HostBook& hosts) { hosts.enter(host); }, stored);
}

bool HostTenure::is_first_in_line() const {
  const HostSeats& seats = claims_.host_seats();
  const auto is_at_work = [&](const HostSeat& seat) {
    return seat.owner == owner() && seat.wants_claim;
  };
  return seat_ && std::ranges::find(seats, owner(), &HostSeat::owner) == *seat_ &&
         std::ranges::none_of(seats, is_at_work);
}

bool HostTenure::is_preferred() const {
  if (!setup_.holder || (seat_ && (*seat_)->wants_claim)) return true;
  return !volume_.is_served_elsewhere() && is_first_in_line();
}

// Writing.

void HostTenure::ask_for_permit(std::function<void(int)> answer) {
  if (!seat_) return answer(EPERM);
  ++permits_asked_;
  awaiting_permit_.push_back(std::move(answer));
  if (awaiting_permit_.size() == 1) seek_permit();
}

// The write that asks may be a ghost, from a path that the host has long given up. The first
// confirmation keeps such a one from evicting anybody. The second, when no other path can write any
// more, shows that none has carried a later write than those that wait here.
void HostTenure::seek_permit() {
  if (is_confirmed_) return note_writes();
  after_confirmation([this] {
    is_claiming_ = true;
    note_claim();
    setup_.holder->acquire(setup_.request,
                           lifeline_.guard(std::bind_front(&HostTenure::on_claimed, this)));
  });
}

void HostTenure::after_confirmation(const std::function<void()>& go_on) {
  setup_.intent.confirm_path(lifeline_.guard(
      [this, go_on](bool is_confirmed) { is_confirmed ? go_on() : answer_all(ECANCELED); }));
}

void HostTenure::on_claimed(const ClaimResult& result) {
  is_claiming_ = false;
  has_claim_ = !result.denial;
  note_claim();
  if (result.denial) return on_denial(*result.denial);
  after_confirmation([this] {
    is_confirmed_ = true;
    note_writes();
  });
}

// With the claim, it answers for what the host's earlier paths have left unflushed.
void HostTenure::note_claim() {
  if (seat_) (*seat_)->wants_claim = is_claiming_ || has_claim_ || keeper_;
  const HostBook::Host* host = claims_.hosts().find(owner());
  if (host != nullptr && is_writer()) mark_ = host->marks;
}

// A host would pass any error on to its applications, so its writes wait for all that may pass.
void HostTenure::on_denial(const Denial& denial) {
  using enum Denial::Kind;
  const bool may_pass = denial.kind == try_again || denial.kind == unavailable;
  const Claimant& host = setup_.request.claimant;
  log::warning("export {}: the host {} at {} may not write{}: {}", setup_.exported->name,
               host.hostname, host.address, may_pass ? " yet" : "", denial.reason);
  may_pass ? seek_again_.start(kTenureTick) : answer_all(EPERM);
}

void HostTenure::note_writes() {
  if (setup_.exported->sync) return answer_all(0);
  if (!claims_.keeps_record()) return setup_.evict();
  claims_.change_hosts([this](HostBook& hosts) { mark_ = hosts.note_writes(owner()); },
                       lifeline_.guard([this](const Error* error) {
                         error == nullptr ? answer_all(0)
                                          : on_denial({Denial::Kind::try_again, error->what()});
                       }));
}

void HostTenure::answer_all(int error) {
  for (const auto& answer : std::exchange(awaiting_permit_, {})) answer(error);
}

// Between writes.

void HostTenure::tick() {
  tick_.start(kTenureTick);
  if (key_of(volume_) != setup_.intent.key || claims_.hosts().objection_to_attaching(owner()))
    return setup_.evict();
  if (is_writer()) return rest_if_idle();
  const HostBook::Host* host = claims_.hosts().find(owner());
  is_known_as_writer_ |= host != nullptr && host->has_written;
  // The path that had the claim has gone, and a filesystem that is idle must not lose its disk.
  if (is_known_as_writer_ && is_first_in_line() && !volume_.has_writer_elsewhere()) keep_claim();
}

void HostTenure::keep_claim() {
  keeper_ = std::make_shared<ClaimHolder>(claims_.loop(), setup_.exported->volume);
  keeper_member_ = keeper_->join([this](ClaimHolder::Loss) {
    claims_.loop().post(lifeline_.guard([this] { stop_keeping(); }));
  });
  note_claim();
  keeper_->acquire(setup_.request, lifeline_.guard([this](const ClaimResult& result) {
    is_keeping_ = is_known_as_writer_ = !result.denial;
    is_keeping_ ? note_claim() : stop_keeping();
  }));
}

void HostTenure::stop_keeping() {
  const auto keeper = std::exchange(keeper_, nullptr);
  if (!keeper) return;
  is_keeping_ = false;
  note_claim();
  keeper->leave(keeper_member_, false);
}

bool HostTenure::needs_flush() const {
  const HostBook::Host* host = claims_.hosts().find(owner());
  return is_writer() && host != nullptr && host->has_unflushed_writes && host->marks == mark_ &&
         volume_.storage()->has_cache() && volume_.syncs().error() == 0;
}

// From then on, a power cut costs the host nothing. Its next write waits for the record.
void HostTenure::rest_if_idle() {
  if (is_resting_ || !awaiting_permit_.empty() || !needs_flush()) return;
  is_resting_ = true;
  setup_.revoke_idle_permits(lifeline_.guard([this, asked = permits_asked_](bool are_all_idle) {
    is_resting_ = are_all_idle && permits_asked_ == asked;
    if (is_resting_) flush([this] { is_resting_ = false; });
  }));
}

void HostTenure::flush(const std::function<void()>& done) {
  flushing_ = standstills_.begin(
      {setup_.exported->volume},
      [this, done, mark = mark_](TimePoint, const Error* error) {
        flushing_.reset();
        // If this cannot be stored, the record only errs on the safe side.
        if (error == nullptr && claims_.keeps_record()) {
          claims_.change_hosts([&](HostBook& hosts) { hosts.note_flush(owner(), mark); },
                               [](const Error*) {});
        }
        done();
      },
      Standstills::LostWrites::ignore);
}

// The end.

void HostTenure::end(bool is_leaving, std::function<void()> done) {
  lifeline_.cut();
  tick_.cancel();
  seek_again_.cancel();
  flushing_.reset();
  const bool owes_flush = needs_flush();
  has_claim_ = is_claiming_ = false;
  stop_keeping();
  if (seat_) (*seat_)->wants_claim = false;
  const auto finish = [this, is_leaving, done = std::move(done)] {
    const bool was_seated = seat_.has_value();
    give_up_seat();
    if (is_leaving && was_seated && claims_.keeps_record()) note_shutdown();
    done();
  };
  owes_flush ? flush(finish) : finish();
}

// A path that is down may come back, with the host's filesystem still on it.
void HostTenure::note_shutdown() {
  bool has_other_path = false;
  for (const HostSeat& seat : claims_.host_seats()) {
    if (seat.owner == owner() && seat.path == setup_.intent.path) return;
    has_other_path |= seat.owner == owner();
  }
  const HostBook::Host* host = claims_.hosts().find(owner());
  if (host == nullptr) return;
  if (!volume_.has_other_servers())
    has_other_path |= std::ranges::any_of(
        host->paths, [this](const auto& path) { return path != setup_.intent.path; });
  if (!has_other_path) return claims_.forget_host(owner());
  claims_.change_hosts([this](HostBook& hosts) { hosts.remove_path(owner(), setup_.intent.path); },
                       [](const Error*) {});
}

void HostTenure::give_up_seat() {
  if (const auto seat = std::exchange(seat_, std::nullopt)) claims_.host_seats().erase(*seat);
}

}  // namespace farblk
