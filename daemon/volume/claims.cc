#include "daemon/volume/claims.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"
#include "storage/arbiter.h"

namespace farblk {

Claims::Claims(EventLoop& loop, std::shared_ptr<StateStore> store, std::string disk_id,
               std::string cache_id, Duration grace, const std::optional<StateRecord>& stored)
    : loop_(loop),
      disk_id_(std::move(disk_id)),
      cache_id_(std::move(cache_id)),
      cache_epoch_(loop.random_uuid()),
      empty_book_(loop, grace),
      book_(empty_book_),
      record_(loop, std::move(store), record_name(disk_id_)),
      // The end of a grace period is stored too, or a restart would bring the claim back to life.
      grace_ends_(loop, [this] { note_change(); }) {
  if (stored) load_epoch(*stored);
}

std::string Claims::record_name(const std::string& disk_id) {
  return to_file_name(disk_id) + ".claims";
}

void Claims::load_epoch(const StateRecord& record) {
  if (record.text("disk") != disk_id_) record.reject("it belongs to another disk");
  is_clean_ = record.number("clean") != 0;
  const bool nothing_was_lost = is_clean_ || record.text("cache") == cache_id_;
  cache_epoch_ = nothing_was_lost ? record.uuid("cache-epoch") : loop_.random_uuid();
}

void Claims::take_over(const std::optional<StateRecord>& stored, TimePoint heard_at) {
  if (stored) {
    load_epoch(*stored);
    book_.load(*stored, heard_at);
    record_.assume_stored(*stored);
    has_record_ = true;
  }
  keeps_record_ = true;
  watch_grace();
}

void Claims::follow(const std::optional<StateRecord>& stored, TimePoint heard_at) {
  has_gateways_ = true;
  book_ = empty_book_;
  record_.assume_stored({});
  if (!stored) return;
  load_epoch(*stored);
  book_.load(*stored, heard_at);
}

void Claims::stand_down() {
  keeps_record_ = has_record_ = false;
  for (auto& withdraw : book_.withdraw_all()) loop_.post(std::move(withdraw));
  refuse_waiters({EAGAIN, "another gateway has taken over"});
}

void Claims::refuse_waiters(const ClaimResult& refusal) {
  being_stored_.reset();
  for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.answer(refusal);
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
  record.set("disk", disk_id_);
  record.set("cache", cache_id_);
  record.set("cache-epoch", to_hex(cache_epoch_));
  record.set("clean", is_clean ? 1 : 0);
  book.store_in(record);
  if (has_gateways_) book.list_attached_in(record);
  return record;
}

void Claims::acquire(ClaimRequest request, Answer answer) {
  waiters_.push_back({std::move(request), std::move(answer)});
  serve_waiters();
}

void Claims::serve_waiters() {
  // The answers come last, because those who get them may call us again.
  std::vector<std::pair<Answer, ClaimResult>> answers;
  for (auto next = waiters_.begin(); next != waiters_.end() && !being_stored_;) {
    const auto waiter = next++;
    if (auto result = try_to_serve(waiter)) {
      answers.emplace_back(std::move(waiter->answer), std::move(*result));
      waiters_.erase(waiter);
    }
  }
  for (const auto& [answer, result] : answers) answer(result);
}

// A grant is tried on a copy of the book, and takes effect only if the store holds just what it
// leads to. If not, that is stored first and the request is judged afresh. So a store that fails
// leaves nothing to undo, and a reconnect that changes nothing does not need the store at all.
std::optional<ClaimResult> Claims::try_to_serve(std::list<Waiter>::iterator waiter) {
  const ClaimRequest& request = waiter->request;
  if (auto refusal = book_.objection(request)) return refusal;
  if (evict_predecessors(request.claimant.owner)) return std::nullopt;

  ClaimBook with_grant = book_;
  ClaimResult result = with_grant.grant(request);
  StateRecord record = record_of(with_grant, false);
  if (keeps_record_ && !record_.holds(record)) {
    has_record_ = true;
    being_stored_ = waiter;
    record_.save(std::move(record), [this](const Error* error) { on_grant_stored(error); });
    return std::nullopt;
  }
  book_ = std::move(with_grant);
  is_clean_ = false;
  return result;
}

void Claims::on_grant_stored(const Error* error) {
  const auto waiter = std::exchange(being_stored_, std::nullopt);
  if (error != nullptr && waiter) {
    log::error("disk {}: {}", disk_id_, error->what());
    const Answer answer = std::move((*waiter)->answer);
    waiters_.erase(*waiter);
    answer({EAGAIN, "the server cannot store its claim; see its log"});
  }
  serve_waiters();
  // If the request was refused after all, the record still has to lose its claim.
  if (error == nullptr && !being_stored_) note_change();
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

void Claims::release_all(Done stored) {
  book_.release_all();
  evict_predecessors({});
  store(std::move(stored));
}

void Claims::drop_waiters() {
  being_stored_.reset();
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
  watch_grace();
  store([this](const Error* error) {
    if (error == nullptr || error->code() == kNotServedHere) return;
    log::warning("disk {}: after a restart, an old claim will be held again: {}", disk_id_,
                 error->what());
  });
}

void Claims::store(Done done) {
  if (!has_record_) return done(nullptr);
  StateRecord record = record_of(book_, is_clean_);
  if (record_.holds(record)) return done(nullptr);
  record_.save(std::move(record), std::move(done));
}

}  // namespace farblk
