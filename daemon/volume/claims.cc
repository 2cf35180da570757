#include "daemon/volume/claims.h"

#include <algorithm>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {

namespace {

// Sharers resume by their generation alone. A disk whose record was removed must not give out the
// same one again, so it starts with a random one.
ClaimAccounts fresh_accounts(const Uuid& random) {
  return {.shared_generation = (std::uint64_t{1} << 32) + crc32c(random)};
}

}  // namespace

Claims::Claims(EventLoop& loop, VolumeRecord& record, std::string cache_id, Duration grace,
               const std::optional<StateRecord>& stored)
    : loop_(loop),
      record_(record),
      cache_id_(std::move(cache_id)),
      grace_(grace),
      cache_epoch_(loop.random_uuid()),
      empty_book_(loop, grace, fresh_accounts(cache_epoch_)),
      book_(empty_book_),
      // The end of a grace period is stored too, or a restart would bring the claim back to life.
      grace_ends_(loop, [this] { note_change(); }),
      review_again_(loop, [this] { review_write_through(); }) {
  if (!stored) return;
  load_epoch(*stored);
  // The claims may be another daemon's, but a rollback concerns readers too.
  const ClaimAccounts accounts = ClaimAccounts::from(*stored, {});
  book_.load_rollbacks(accounts.rollbacks, accounts.rolling_back_to);
}

void Claims::load_book(const StateRecord& record, TimePoint heard_at) {
  book_.load(ClaimAccounts::from(record, heard_at + grace_));
}

bool Claims::load_epoch(const StateRecord& record) {
  if (volume_id_in(record) != record_.id()) record.reject("it belongs to another disk");
  is_clean_ = record.number("clean") != 0;
  const bool nothing_was_lost = is_clean_ || record.text("cache") == cache_id_;
  cache_epoch_ = nothing_was_lost ? record.uuid("cache-epoch") : loop_.random_uuid();
  return nothing_was_lost;
}

void Claims::take_over(const std::optional<StateRecord>& stored, TimePoint heard_at) {
  if (stored) {
    const bool has_lasted = load_epoch(*stored);
    load_book(*stored, heard_at);
    if (is_clean_) book_.hosts().note_clean_disk();
    if (!has_lasted) book_.note_loss_of_cache();
    record_.writer().assume_stored(*stored);
    has_record_ = true;
  }
  keeps_record_ = true;
  watch_grace();
}

void Claims::follow(const std::optional<StateRecord>& stored, TimePoint heard_at) {
  has_gateways_ = true;
  book_ = empty_book_;
  record_.writer().assume_stored({});
  if (!stored) return;
  load_epoch(*stored);
  load_book(*stored, heard_at);
  record_.notes.placement = Placement::from(*stored);
}

void Claims::stand_down() {
  keeps_record_ = has_record_ = false;
  for (auto& withdraw : book_.withdraw_all()) loop_.post(std::move(withdraw));
  refuse_waiters({Denial::Kind::try_again, "another gateway has taken over"});
}

void Claims::refuse_waiters(const Denial& denial) {
  being_served_.reset();
  for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.answer({denial});
}

void Claims::prolong_grace() {
  book_.prolong_grace();
  watch_grace();
}

bool Claims::has_attached_writers() const {
  return std::ranges::any_of(holders(), &ClaimInfo::attached);
}

StateRecord Claims::record_of(const ClaimBook& book, bool is_clean) const {
  StateRecord record;
  record.set("cache", cache_id_);
  record.set("cache-epoch", to_hex(cache_epoch_));
  record.set("clean", is_clean ? 1 : 0);
  book.accounts().store_in(record, loop_.now());
  if (has_gateways_) book.accounts().list_attached_in(record);
  return record_.with_claims(std::move(record));
}

void Claims::acquire(ClaimRequest request, Answer answer) {
  waiters_.push_back({std::move(request), std::move(answer)});
  serve_waiters();
}

void Claims::serve_waiters() {
  // The answers come last, because those who get them may call us again.
  std::vector<std::pair<Answer, ClaimResult>> answers;
  for (auto next = waiters_.begin(); next != waiters_.end() && !being_served_;) {
    const auto waiter = next++;
    if (auto result = try_to_serve(waiter)) {
      answers.emplace_back(std::move(waiter->answer), std::move(*result));
      waiters_.erase(waiter);
    }
  }
  for (const auto& [answer, result] : answers) answer(result);
  review_write_through();
}

// A grant is tried on a copy of the book, and takes effect only if the store holds just what it
// leads to. If not, that is stored first and the request is judged afresh. So a store that fails
// leaves nothing to undo, and a reconnect that changes nothing does not need the store at all.
std::optional<ClaimResult> Claims::try_to_serve(std::list<Waiter>::iterator waiter) {
  const ClaimRequest& request = waiter->request;
  if (auto denial = book_.objection(request)) return ClaimResult{std::move(denial)};
  if (evict_predecessors(request.claimant.owner)) return std::nullopt;

  ClaimBook with_grant = book_;
  ClaimResult result = with_grant.grant(request, is_clean_);
  if (result.is_new_writer && !request.shared)
    with_grant.hosts().overtake_absent(host_seats_, request.claimant.owner);
  const bool must_be_clean = result.writes_through || (result.inherits_writes && request.settle);
  if (must_be_clean && !is_clean_) {
    if (!waiter->has_failed_to_settle) {
      settle(waiter);
      return std::nullopt;
    }
    return ClaimResult{Denial{Denial::Kind::try_again,
                              "its disk cannot be flushed; see 'farblk status' on the server"}};
  }
  record_.notes.fingerprint.reset();
  is_forgotten_ = false;
  StateRecord record = record_of(with_grant, result.writes_through);
  if (keeps_record_ && !record_.writer().holds(record)) {
    has_record_ = true;
    being_served_ = waiter;
    record_.writer().save(std::move(record),
                          [this](const Error* error) { on_grant_stored(error); });
    return std::nullopt;
  }
  book_ = std::move(with_grant);
  is_clean_ = result.writes_through;
  set_write_through(result.writes_through);
  return result;
}

void Claims::set_write_through(bool is_on) {
  if (writes_through_.exchange(is_on) == is_on) return;
  log::info("disk {}: {}", record_.id(),
            is_on ? "a migration has begun, so each write is synced" : "its migration is over");
}

void Claims::settle(std::list<Waiter>::iterator waiter) {
  set_write_through(true);
  being_served_ = waiter;
  waiter->settling = waiter->request.settle([this, waiter](const Error* error) {
    being_served_.reset();
    waiter->settling.reset();
    waiter->has_failed_to_settle = error != nullptr;
    // One that was there before goes on without replay, and learns of the failure from its flushes.
    if (error != nullptr && waiter->request.generation) waiter->request.settle = nullptr;
    is_clean_ = error == nullptr;
    serve_waiters();
  });
}

// A mapping that was told that its writes are durable must learn otherwise before they cease to be,
// so it is made to reopen. For the other kinds of writer, the record only has to say so first.
void Claims::review_write_through() {
  const auto is_needless = [this] {
    return writes_through_ && !being_served_ && has_attached_writers() &&
           !book_.needs_write_through();
  };
  if (!is_needless()) return;
  // A reopen that the store fails would make an outage of it.
  store([this, is_needless](const Error* error) {
    if (!is_needless()) return;
    if (error != nullptr) return review_again_.start(std::chrono::seconds(1));
    if (is_clean_ && book_.reopen_writers([this](auto reopen) { loop_.post(std::move(reopen)); }))
      return;
    std::exchange(is_clean_, false) ? review_write_through() : set_write_through(false);
  });
}

void Claims::note_flush(std::uint64_t ticket) {
  book_.note_flush(ticket);
  note_change();
}

bool Claims::awaits_replay() const {
  const auto writer = book_.lost_writer();
  return writer && writer->holds;
}

void Claims::note_standstill() {
  if (is_clean_ || has_attached_writers() || being_served_) return;
  is_clean_ = true;
  is_forgotten_ = false;
  has_record_ = keeps_record_;  // A disk with snapshots needs its fingerprint.
  note_change();
}

void Claims::move_to_cache(std::string cache_id) {
  cache_id_ = std::move(cache_id);
  has_record_ = keeps_record_;
  is_forgotten_ = false;
}

void Claims::move_to_record(bool has_gateways) {
  has_gateways_ = has_gateways;
  keeps_record_ = has_record_ = true;
}

void Claims::on_grant_stored(const Error* error) {
  const auto waiter = std::exchange(being_served_, std::nullopt);
  if (error != nullptr && waiter) {
    log::error("disk {}: {}", record_.id(), error->what());
    const Answer answer = std::move((*waiter)->answer);
    waiters_.erase(*waiter);
    answer({Denial{Denial::Kind::try_again, "the server cannot store its claim; see its log"}});
  }
  serve_waiters();
  // If the request was refused after all, the record still has to lose its claim.
  if (error == nullptr && !being_served_) note_change();
}

bool Claims::evict_predecessors(const Uuid& owner) {
  return book_.evict_predecessors(
      owner, [this](std::function<void()> evict) { loop_.post(std::move(evict)); });
}

void Claims::detach(std::uint64_t ticket, bool given_up) {
  if (!book_.detach(ticket, given_up)) return;
  note_change();
  serve_waiters();
}

std::optional<std::uint64_t> Claims::make_lasting(std::uint64_t ticket) {
  const auto generation = book_.make_lasting(ticket);
  if (generation) note_change();
  return generation;
}

void Claims::release_all(Done stored) {
  book_.release_all();
  book_.hosts().overtake_absent(host_seats_, {});
  evict_predecessors({});
  store(std::move(stored));
}

void Claims::change_hosts(const std::function<void(HostBook&)>& change, Done stored) {
  change(book_.hosts());
  has_record_ = true;
  is_forgotten_ = false;
  store(std::move(stored));
}

void Claims::forget_host(const Uuid& owner) {
  book_.forget_host(owner);
  note_change();
  serve_waiters();
}

void Claims::note_rewrite() {
  if (!has_record_) return;
  log::warning(
      "disk {}: a program other than farblkd has written to it, so no earlier writer resumes by "
      "itself",
      record_.id());
  // If this cannot be stored, neither is the end of the evidence, and so it is found again.
  release_all([](const Error*) {});
}

void Claims::drop_waiters() {
  being_served_.reset();
  waiters_.clear();
}

void Claims::renew_grace() {
  const std::size_t holders_before = holders().size();
  book_.renew_grace();
  // A grace period that ran out during a slow start has been stored as ended.
  holders().size() != holders_before ? note_change() : watch_grace();
}

void Claims::watch_grace() {
  const TimePoint next = book_.next_end_of_grace();
  next == TimePoint::max() ? grace_ends_.cancel() : grace_ends_.start(next - loop_.now());
}

void Claims::note_change() {
  book_.note_lone_writers();
  watch_grace();
  store([this](const Error* error) {
    if (error == nullptr || error->code() == kNotServedHere) return;
    log::warning("disk {}: after a restart, an old claim will be held again: {}", record_.id(),
                 error->what());
  });
  review_write_through();
}

void Claims::store(Done done) {
  if (!has_record_) return done(nullptr);
  if (is_forgotten_) return record_.writer().remove(std::move(done));
  StateRecord record = record_of(book_, is_clean_);
  if (record_.writer().holds(record)) return done(nullptr);
  record_.writer().save(std::move(record), std::move(done));
}

}  // namespace farblk
