// The rules for who may write to a disk, and who may come back to it after an outage. The book only
// keeps the accounts: Claims does the waiting and the storing.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/loop/offload.h"
#include "daemon/volume/claim_accounts.h"
#include "daemon/volume/denial.h"

namespace farblk {

inline constexpr std::string_view kAwaitsRollback = "it is being rolled back to a snapshot";

std::string describe_claimant(const Claimant& claimant);

struct ClaimRequest {
  Claimant claimant;
  // May join one other writer, but only at its first open. Once that one has gone, it is a writer
  // like any other.
  bool migration = false;
  bool has_written = false;      // This is not the mapping's first open.
  bool shared = false;           // May join any number of writers that also share, and no others.
  bool replays = false;          // Its old writes would bury those of any other writer.
  bool has_flushed_all = false;  // So nothing that another has written is in danger from it.
  bool is_durable = false;       // Its export syncs every write.
  // It is told whether its writes are durable, and opens anew by itself after `withdraw`.
  bool can_reopen = false;
  // The claim ends when it is detached, with no grace period: for the direct NBD clients.
  bool transient = false;
  bool is_host = false;         // See HostBook.
  std::uint64_t rollbacks = 0;  // That a host knows of.
  // Whether it has gone while its request was waiting. A grant would bring a forgotten host back.
  std::function<bool()> has_gone;
  // For the daemon itself: the disk id of a snapshot. From the grant until end_rollback(), the disk
  // is nobody else's, across restarts too.
  std::string rolls_back_to;
  bool only_finishes_rollback = false;  // Another gateway may have been quicker.
  // For a mapping that resumes: succeed only if nobody else wrote since this generation.
  std::optional<std::uint64_t> generation;
  // A newer session of the owner takes over, or an operator releases the claim: refuse all new
  // I/O, wait for what has started, then call Claims::detach. Runs on the claims' loop.
  std::function<void()> evict;
  // The same for when another gateway takes over, which is nothing against the writer. If it is
  // empty, `evict` serves.
  std::function<void()> withdraw;
  // Waits for the disk's started writes and flushes it. Destroying the result cancels that. Empty
  // if the disk has no cache, or the writer can never have a partner.
  std::function<std::shared_ptr<void>(Done)> settle;
};

struct ClaimResult {
  std::optional<Denial> denial;  // With one, the rest does not count.
  std::uint64_t ticket = 0;      // For detach.
  std::uint64_t generation = 0;
  bool is_sole_writer = false;  // No other may write now, and none has over its unflushed writes.
  // Its writes must be durable, since a replay could not make up for their loss: it has a partner,
  // or has not flushed since it had one.
  bool writes_through = false;
  bool inherits_writes = false;  // It takes over from a source that had not flushed.
  bool is_new_writer = false;    // It did not hold the disk until now.
  bool had_lost_writes = false;  // As far as the book knew.
};

struct ClaimInfo {
  Claimant claimant;
  std::uint64_t generation = 0;
  bool attached = false;  // Otherwise it is in its grace period.
};

struct LostWriter {
  Claimant claimant;
  bool holds = false;  // So it is there, or may well be back soon.
};

// A value: a change can be tried on a copy.
class ClaimBook {
 public:
  ClaimBook(const EventLoop& clock, Duration grace, ClaimAccounts accounts)
      : clock_(&clock), grace_(grace), accounts_(std::move(accounts)) {}

  // Why the request must be refused, if so.
  std::optional<Denial> objection(const ClaimRequest& request) const;
  // Whether a writer that must be gone before `owner` writes is still attached: an earlier session
  // of that owner, or one whose claim was released. `evict` gets their callbacks, each only once.
  bool evict_predecessors(const Uuid& owner,
                          const std::function<void(std::function<void()>)>& evict);
  // Only without an objection or a predecessor. `is_clean`: no answered write is unflushed.
  ClaimResult grant(const ClaimRequest& request, bool is_clean);
  // Returns whether the ticket was known.
  bool detach(std::uint64_t ticket, bool given_up);
  // Turns a transient claim into one that is stored, and that its owner can resume. Returns the
  // generation for that, or nothing if the claim has ended.
  std::optional<std::uint64_t> make_lasting(std::uint64_t ticket);
  void release_all();
  void forget_host(const Uuid& owner);  // With its claim, unless that is attached.
  HostBook& hosts() { return accounts_.hosts; }
  void end_rollback() { accounts_.rolling_back_to.clear(); }
  std::vector<std::function<void()>> withdraw_all();  // The callbacks of those who are attached.
  void renew_grace();
  void prolong_grace();  // The same, but not for those whose grace has ended.
  void note_flush(std::uint64_t ticket);
  void note_loss_of_cache();
  void note_lone_writers();  // After any change, and when a grace period has ended.
  // One whose answered writes the disk may lack, and which has neither sent them again nor given
  // them up.
  std::optional<LostWriter> lost_writer() const;

  bool needs_write_through() const;
  // Whether an attached writer counts on the write-through. `reopen` gets the callbacks that make
  // them open anew, each only once.
  bool reopen_writers(const std::function<void(std::function<void()>)>& reopen);

  std::vector<ClaimInfo> holders() const;
  TimePoint next_end_of_grace() const;  // TimePoint::max() if there is none.

  void load(ClaimAccounts accounts) { accounts_ = std::move(accounts); }  // Tickets count on.
  void load_rollbacks(std::uint64_t count, const std::string& unfinished) {
    accounts_.rollbacks = count;
    accounts_.rolling_back_to = unfinished;
  }
  // Whether some client that is away may resume, or must be kept from it.
  bool expects_anyone() const;
  const ClaimAccounts& accounts() const { return accounts_; }

 private:
  using Writer = ClaimAccounts::Writer;

  bool holds(const Writer& writer) const { return writer.holds_at(clock_->now()); }
  Writer* find(const Uuid& owner);
  const Writer* find(const Uuid& owner) const;
  const Writer* rival_of(const Writer* own, bool shared) const;
  bool may_resume(const ClaimRequest& request, std::uint64_t generation, const Writer* own) const;
  bool has_had_partner(const Writer& writer) const;
  bool is_sole_writer(const Writer* own) const;
  std::optional<Denial> objection_to_migration(const Writer* resumer, const Writer& rival) const;
  bool may_join(const ClaimRequest& request, const Writer* own, const Writer& rival) const;
  bool comes_back_anew(const ClaimRequest& request) const;
  void dismiss(const Writer& writer);
  void dismiss_where(const std::function<bool(const Writer&)>& condition);

  const EventLoop* clock_;
  Duration grace_;
  ClaimAccounts accounts_;
  std::uint64_t last_ticket_ = 0;
};

}  // namespace farblk
