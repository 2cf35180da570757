// One disk, whatever it is exported as and whichever storage it is on.
#pragma once

#include "block/stack.h"
#include "daemon/volume/claims.h"
#include "daemon/volume/sync_queue.h"
#include "storage/managed_storage.h"

namespace farblk {

class Gateway;
class SharedRecord;

// What the VolumeWatch has last found.
struct Vitals {
  std::optional<Space> space;
  bool is_pool_nearly_full = false, is_pool_full = false;
  bool is_written_by_another = false;  // Until an operator accepts that.
};

// Control thread only, except for id(), stack() and is_out_of_reach().
//
// Several daemons may offer a disk in Ceph, and take turns in writing to it. This class alone knows
// how: see Gateway.
class Volume {
 public:
  // A `sector_size` of 0 leaves that to the storage. Throws if a record is damaged.
  Volume(EventLoop& control, const std::shared_ptr<StateFiles>& files,
         std::shared_ptr<ManagedStorage> storage, const StoredVolume& stored, Duration grace,
         std::uint32_t sector_size, std::function<void()> on_out_of_reach);
  ~Volume();

  // For when read-only storage has become writable. Another daemon may have written until then, so
  // the records must have been loaded afresh.
  void take_over_state(const StoredVolume& stored);

  const std::string& id() const { return record_.id(); }
  bool was_called(const std::string& earlier_id) const;  // By now or before.
  Geometry geometry() const;                             // As clients see it.
  const std::shared_ptr<ManagedStorage>& storage() const { return storage_; }
  VolumeNotes& notes() { return record_.notes; }
  Stack& stack() { return stack_; }
  SyncQueue& syncs() { return syncs_; }
  Claims& claims() { return claims_; }

  // Only in a standstill, which must last until `done`. The replacement must be writable, and have
  // the same contents durably. Unless this throws or `done` gets an error, the volume is on it from
  // then on, also after a crash, and the old storage is served no more.
  void replace_storage(const std::shared_ptr<ManagedStorage>& replacement, std::string place,
                       Done done);

  void acquire_claim(ClaimRequest request, Claims::Answer answer);
  void release_claims(const Done& done);  // Throws unless they are this daemon's to release.
  void drop_waiters();                    // For an end without draining.

  bool is_writable() const;
  bool has_other_servers() const { return gateway_ != nullptr; }
  bool is_served_elsewhere() const;  // The claims then are only a copy.
  bool is_out_of_reach() const;      // So that clients should turn to another server.
  // For a client that knows a larger size than we do: whether we have yet to look.
  bool may_have_grown_to(std::uint64_t size);

  std::string sync_error() const;  // Both are empty if all is well.
  std::string problem(const std::vector<LoopDevice>& loops) const;
  std::vector<std::pair<std::string, std::string>> further_attributes() const;

  Vitals vitals;

 private:
  Stack::Base base() const;
  void commit_replacement();

  EventLoop& control_;
  std::shared_ptr<StateFiles> files_;
  std::shared_ptr<ManagedStorage> storage_;
  std::uint32_t sector_size_;
  SyncQueue syncs_;
  std::shared_ptr<SharedRecord> shared_record_;
  VolumeRecord record_;
  Claims claims_;
  std::unique_ptr<Gateway> gateway_;
  Stack stack_;
  std::function<void()> replaced_;
  Timer commit_again_;
  Offloader state_calls_;
  Lifeline lifeline_;
};

}  // namespace farblk
