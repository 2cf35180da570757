// Who may write to a disk: promises 4 and 5, and the fence between two sessions of one owner.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/loop/event_loop.h"
#include "core/process/state_file.h"

namespace farblk {

struct Claimant {
  Uuid owner{};
  std::uint64_t run = 0;  // Counts the owner's restarts. A lower one never returns.
  std::string hostname, address, session;
  // Not 0 for a kernel client. It cannot say that it resumes, so we recognise its mapping instead.
  std::uint64_t kernel_mapping = 0;
};

struct ClaimRequest {
  Claimant claimant;
  // May join one other writer, but only at its first open. Once that one has gone, it is a writer
  // like any other.
  bool migration = false;
  bool has_written = false;  // This is not the mapping's first open.
  bool shared = false;       // May join any number of writers that also share, and no others.
  // The claim ends when it is detached, with no grace period: for the direct NBD clients.
  bool transient = false;
  // For a mapping that resumes: succeed only if nobody else wrote since this generation.
  std::optional<std::uint64_t> generation;
  // A newer session of the owner takes over, or an operator releases the claim: refuse all new
  // I/O, wait for what has started, then call Claims::detach. Runs on the claims' loop.
  std::function<void()> evict;
};

struct ClaimResult {
  // 0; EBUSY: another writer holds the disk; ESTALE: another wrote meanwhile, or the owner has
  // restarted; EAGAIN: the claim could not be stored.
  int error = 0;
  std::string reason;
  std::uint64_t ticket = 0;  // For detach.
  std::uint64_t generation = 0;
};

struct ClaimInfo {
  Claimant claimant;
  std::uint64_t generation = 0;
  bool attached = false;  // Otherwise it is in its grace period.
};

// One per volume. All calls but cache_epoch() belong on `loop`, which may block on the store.
class Claims {
 public:
  // Both throw if the stored record is damaged.
  Claims(EventLoop& loop, StateStore& store, std::string disk_id, std::string cache_id,
         Duration grace);
  // For when the disk's write lock is ours. Until then another daemon may keep the record.
  void take_over();

  // `done` runs once any earlier session of the owner has drained, and the claim is stored.
  void acquire(ClaimRequest request, std::function<void(const ClaimResult&)> done);
  // All I/O under the ticket has ended. A claim that was lost, not given up, is held for the grace
  // period.
  void detach(std::uint64_t ticket, bool given_up);
  // The operator's override: evicts every writer, none of which resumes by itself.
  void release_all();
  // For an end without draining: those who still wait keep the volume, and so these claims, alive.
  void drop_waiters() { waiters_.clear(); }
  // Starts the grace period of the stored claims anew, once their owners can reach us.
  void renew_grace();
  std::vector<ClaimInfo> holders() const;

  // Changes when writes that were answered but not flushed may have been lost.
  Uuid cache_epoch() const { return cache_epoch_; }
  // Nothing writes any more, and all is flushed: the epoch may outlive the cache.
  void mark_clean();

  EventLoop& loop() const { return loop_; }
  static std::string record_name(const std::string& disk_id);

 private:
  struct Waiter {
    ClaimRequest request;
    std::function<void(const ClaimResult&)> done;
  };
  struct Writer {
    Claimant claimant;
    std::uint64_t generation = 0;
    bool shared = false;
    bool transient = false;
    bool revoked = false;      // By an operator; it goes once it has drained.
    std::uint64_t ticket = 0;  // Not zero while attached.
    TimePoint held_until;
    std::function<void()> evict;
  };

  bool holds(const Writer& writer) const;
  Writer* find(const Uuid& owner);
  std::optional<ClaimResult> objection(const ClaimRequest& request);
  const Writer* rival_of(const Writer* own, bool shared) const;
  bool may_resume(const ClaimRequest& request, std::uint64_t generation, const Writer* own) const;
  bool may_join(const ClaimRequest& request, const Writer* own, const Writer& rival) const;
  void dismiss(const Writer& writer);
  void dismiss_where(const std::function<bool(const Writer&)>& condition);
  bool evict_predecessors(const Uuid& owner);
  ClaimResult grant(ClaimRequest& request);
  void serve_waiters();
  void watch_grace();
  void note_change();
  void load_epoch(const StateRecord& record);
  void load_writers(const StateRecord& record);
  void save(bool clean = false);

  EventLoop& loop_;
  StateStore& store_;
  std::string disk_id_, cache_id_;
  Duration grace_;
  Uuid cache_epoch_{};
  std::uint64_t last_generation_ = 0, last_ticket_ = 0;
  std::vector<Writer> writers_;  // Those that hold the disk, or may resume.
  // Writers that share have one generation together. It ends when the disk gets an exclusive writer
  // or its claims are released.
  std::optional<std::uint64_t> shared_generation_ = 0;
  std::vector<std::uint64_t> dismissed_;  // Kernel mappings that may not return, oldest first.
  std::vector<Waiter> waiters_;
  std::string stored_text_;
  bool keeps_record_ = false;
  Timer grace_ends_;
};

}  // namespace farblk
