// One disk, whatever it is exported as and whichever storage it is on.
#pragma once

#include "block/stack.h"
#include "daemon/volume/claims.h"
#include "daemon/volume/stored_volume.h"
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
  std::uint64_t foreign_writes = 0;    // How often any were found.
};

// A storage that has been made ready to take a volume. See MoveTarget.
struct NextStorage {
  std::shared_ptr<ManagedStorage> storage;
  std::string place;
  std::vector<std::string> names;  // See Placement.
  std::uint64_t term = 0;          // In which all that it has was copied.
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

  Uuid cache_epoch() const;  // As clients are told it.

  // Only in a standstill, which must last until `done`. The arrival must have the same contents,
  // durably. Unless `done` gets an error, the volume is on it from then on, also after a crash, and
  // the old storage is served no more.
  void replace_storage(const NextStorage& arrival, const std::string& present_place, Done done);

  // For a move: while the result exists and term() stays the same, all writes pass through this
  // daemon.
  std::shared_ptr<void> hold_term(const Done& held);
  std::uint64_t term() const;

  void acquire_claim(ClaimRequest request, Claims::Answer answer);
  void release_claims(const Done& done);  // Throws unless they are this daemon's to release.
  // See HostBook::accept(). It is an error if there is none to accept.
  void accept_hosts(const std::string& name, const Done& done);
  void drop_waiters();  // For an end without draining.

  bool is_writable() const;
  bool has_other_servers() const { return gateway_ != nullptr; }
  bool is_served_elsewhere() const;   // The claims then are only a copy.
  bool has_writer_elsewhere() const;  // Attached to another gateway, which is alive.
  bool is_out_of_reach() const {
    return is_out_of_reach_;
  }  // So that clients should turn to another server.
  // For a client that knows a larger size than we do: whether we have yet to look.
  bool may_have_grown_to(std::uint64_t size);

  std::string sync_error() const;  // Both are empty if all is well.
  std::string problem(const std::vector<LoopDevice>& loops) const;
  std::vector<std::pair<std::string, std::string>> further_attributes() const;

  Vitals vitals;
  std::string moving_to;  // Empty unless a move is under way.

 private:
  Stack::Base base() const;
  void start_gateway(bool has_term);
  void commit_replacement();
  void leave_record();
  void store_new_record();
  void finish_replacement();
  void again_after(Duration delay, void (Volume::*step)());

  EventLoop& control_;
  std::shared_ptr<StateFiles> files_;
  std::shared_ptr<ManagedStorage> storage_;
  std::uint32_t sector_size_;
  SyncQueue syncs_;
  std::shared_ptr<SharedRecord> shared_record_;
  VolumeRecord record_;
  Claims claims_;
  std::function<void()> on_out_of_reach_;
  std::atomic<bool> is_out_of_reach_ = false;
  std::unique_ptr<Gateway> gateway_;
  Stack stack_;
  struct Replacement {
    NextStorage arrival;
    Placement before;
    Done done;
  };
  std::unique_ptr<Replacement> replacement_;  // While one is under way.
  std::optional<Offloader> arbiter_calls_;
  Lifeline lifeline_;
};

}  // namespace farblk
