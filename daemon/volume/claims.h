// Hands out the right to write to one volume. A claim is stored before it is granted, and granted
// only once the writes of its owner's earlier session have ended.
//
// While a migration gives the disk two writers, neither may replay, and neither would notice that
// the other's writes were lost. So no answered write is left in the cache during that time.
#pragma once

#include <atomic>
#include <list>

#include "daemon/volume/claim_book.h"
#include "daemon/volume/volume_record.h"

namespace farblk {

inline constexpr std::string_view kAwaitsReplay =
    "the server has lost its cache, and the disk's writer has yet to send its writes again";

// All calls but cache_epoch() and writes_through() belong on `loop`. A Done may run inside the call
// that it is given to.
class Claims {
 public:
  using Answer = std::function<void(const ClaimResult&)>;

  // Both take the stored record, if there is one, and throw if it is damaged.
  Claims(EventLoop& loop, VolumeRecord& record, std::string cache_id, Duration grace,
         const std::optional<StateRecord>& stored);
  // For when the disk's write lock is ours. Until then another daemon may be keeping the record.
  // The stored claims were last known to be in use at `heard_at`.
  void take_over(const std::optional<StateRecord>& stored, TimePoint heard_at);
  bool keeps_record() const { return keeps_record_; }

  // For a Gateway. While another one keeps the record, these claims only follow it.
  void follow(const std::optional<StateRecord>& stored, TimePoint heard_at);
  std::optional<Denial> objection(const ClaimRequest& request) const {
    return book_.objection(request);
  }
  void stand_down();  // Stops keeping the record, and withdraws the disk from every writer.
  void refuse_waiters(const Denial& denial);
  void prolong_grace();
  bool has_attached_writers() const;
  bool is_at_rest() const { return holders().empty() && waiters_.empty() && !is_storing(); }

  void acquire(ClaimRequest request, Answer answer);
  // All I/O under the ticket has ended. A claim that was lost, not given up, is held for the grace
  // period.
  void detach(std::uint64_t ticket, bool given_up);
  std::optional<std::uint64_t> make_lasting(std::uint64_t ticket);  // See ClaimBook.
  // For the first flush of one that replays or writes through.
  void note_flush(std::uint64_t ticket);
  std::optional<LostWriter> lost_writer() const { return book_.lost_writer(); }
  bool awaits_replay() const;  // Such a writer is there, or may well be back soon.
  // While it is set, every write must be durable before it is answered.
  const std::atomic<bool>& writes_through() const { return writes_through_; }
  // The operator's override: evicts every writer at once, and none of them resumes by itself.
  // `stored` says whether that will outlast a restart.
  void release_all(Done stored);
  // See ClaimAccounts.
  const std::string& rolling_back_to() const { return book_.accounts().rolling_back_to; }
  std::uint64_t rollbacks() const { return book_.accounts().rollbacks; }
  void end_rollback() { book_.end_rollback(); }  // The caller stores that.
  // For an end without draining: those who still wait keep the volume, and so these claims, alive.
  void drop_waiters();
  // Starts the grace period of the stored claims anew, once their owners can reach us.
  void renew_grace();
  std::vector<ClaimInfo> holders() const { return book_.holders(); }

  // For a HostTenure.
  HostSeats& host_seats() { return host_seats_; }
  const HostBook& hosts() const { return book_.accounts().hosts; }
  // Only while these claims keep the record. The change stands even if it cannot be stored.
  void change_hosts(const std::function<void(HostBook&)>& change, Done stored);
  void forget_host(const Uuid& owner);

  // Changes when writes that were answered but not flushed may have been lost.
  Uuid cache_epoch() const { return cache_epoch_; }
  // Nothing writes any more, and all is flushed, so losing the cache will lose no write.
  void mark_clean() { is_clean_ = true; }
  void note_standstill();  // No write is under way, and all is flushed.
  void note_rewrite();     // By another program. No earlier writer resumes over that.
  // For a new storage, in a standstill. Nothing is lost, so the epoch stays.
  void move_to_cache(std::string cache_id);
  void move_to_record(bool has_gateways);  // After VolumeRecord::move_to(). It is ours to keep.

  bool lacks_fingerprint() const {
    return has_record_ && !has_gateways_ && !record_.notes.fingerprint;
  }
  bool may_be_forgotten() const { return has_record_ && !has_gateways_ && !book_.expects_anyone(); }
  void forget() { is_forgotten_ = true; }  // store() removes the record, until the next claim.
  void remember() { is_forgotten_ = false; }

  // Brings the record up to date. Destroy the claims only when they are not storing, or a late
  // write could replace the record of their successor.
  void store(Done done);
  bool is_storing() const { return !record_.writer().is_idle(); }

  EventLoop& loop() const { return loop_; }

 private:
  struct Waiter {
    ClaimRequest request;
    Answer answer;
    std::shared_ptr<void> settling;
    bool has_failed_to_settle = false;
  };

  bool evict_predecessors(const Uuid& owner);
  void serve_waiters();
  std::optional<ClaimResult> try_to_serve(std::list<Waiter>::iterator waiter);
  void settle(std::list<Waiter>::iterator waiter);
  void set_write_through(bool is_on);
  void review_write_through();
  void on_grant_stored(const Error* error);
  void note_change();
  void watch_grace();
  void load_book(const StateRecord& record, TimePoint heard_at);
  bool load_epoch(const StateRecord& record);  // Returns whether it has lasted.
  StateRecord record_of(const ClaimBook& book, bool is_clean) const;

  EventLoop& loop_;
  VolumeRecord& record_;
  std::string cache_id_;
  Duration grace_;
  Uuid cache_epoch_{};
  const ClaimBook empty_book_;
  ClaimBook book_;
  HostSeats host_seats_;
  bool has_gateways_ = false;
  bool keeps_record_ = false;
  bool has_record_ = false;  // Otherwise nobody has ever written, and there is nothing to store.
  bool is_forgotten_ = false;
  bool is_clean_ = false;  // No answered write is unflushed, and none can come to be.
  std::atomic<bool> writes_through_ = false;
  std::list<Waiter> waiters_;
  std::optional<std::list<Waiter>::iterator> being_served_;  // The other waiters wait for it.
  Timer grace_ends_, review_again_;
};

}  // namespace farblk
