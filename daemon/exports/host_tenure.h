// The right of one path of a host to write: see HostBook and HostIntent. It takes the claim when a
// write waits, and keeps the volume's record true about whether the host has unflushed writes.
#pragma once

#include "daemon/exports/claim_holder.h"
#include "daemon/exports/export.h"
#include "daemon/exports/intent.h"
#include "daemon/volume/standstill.h"

namespace farblk {

DiskKey key_of(Volume& volume);

// Control thread only.
class HostTenure {
 public:
  struct Setup {
    std::shared_ptr<const Export> exported;
    HostIntent intent;
    ClaimRequest request;
    std::shared_ptr<ClaimHolder> holder;  // Null if the host may only read.
    // See GatedDisk::revoke_idle_permit(). The answer is whether it holds for every view.
    std::function<void(std::function<void(bool)>)> revoke_idle_permits;
    std::function<void()> evict;
  };
  HostTenure(Standstills& standstills, Setup setup);
  HostTenure(const HostTenure&) = delete;
  HostTenure& operator=(const HostTenure&) = delete;
  ~HostTenure();

  void enter_in_record(const Done& stored);
  void ask_for_permit(std::function<void(int error)> answer);
  // Once no write is left. A host that has said that it leaves is forgotten with its last path.
  void end(bool is_leaving, std::function<void()> done);

  bool is_writer() const { return has_claim_ || is_keeping_; }
  bool is_preferred() const;  // Among the host's paths, as the one for its writes.

 private:
  const Uuid& owner() const { return setup_.request.claimant.owner; }
  bool is_first_in_line() const;
  void seek_permit();
  void after_confirmation(const std::function<void()>& go_on);
  void on_claimed(const ClaimResult& result);
  void note_claim();
  void on_denial(const Denial& denial);
  void note_writes();
  void answer_all(int error);
  void tick();
  void keep_claim();
  void stop_keeping();
  void rest_if_idle();
  bool needs_flush() const;
  void flush(const std::function<void()>& done);
  void note_shutdown();
  void give_up_seat();

  Standstills& standstills_;
  Setup setup_;
  Volume& volume_;
  Claims& claims_;
  std::optional<HostSeats::iterator> seat_;
  bool has_claim_ = false, is_claiming_ = false, is_confirmed_ = false;
  // Holds the claim for a host that has not written through this path. No write runs under it, so
  // it can give way to any path of the host, and cost none its connection.
  std::shared_ptr<ClaimHolder> keeper_;
  std::uint64_t keeper_member_ = 0;
  bool is_keeping_ = false;
  bool is_known_as_writer_ = false;  // The record has had it so, for any of its paths.
  bool is_resting_ = false;
  std::uint64_t mark_ = 0;  // See HostBook::note_writes().
  std::uint64_t permits_asked_ = 0;
  std::vector<std::function<void(int)>> awaiting_permit_;
  Standstills::Handle flushing_;
  Timer tick_, seek_again_;
  Lifeline lifeline_;
};

}  // namespace farblk
