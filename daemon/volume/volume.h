// One disk, whatever names it is exported under. Shared by all threads.
#pragma once

#include <memory>

#include "block/filters/range_lock.h"
#include "block/filters/room_watch.h"
#include "block/gate.h"
#include "daemon/volume/gateway.h"
#include "daemon/volume/sync_queue.h"
#include "storage/storage.h"

namespace farblk {

// What the state directory holds about a volume.
struct VolumeRecords {
  // A copy of what load() needs, since it may outlive the storage.
  struct Names {
    explicit Names(const Storage& storage);
    std::string id;
    std::vector<std::string> former_ids;  // Records under these are renamed.
  };
  static VolumeRecords load(StateFiles& files, const Names& names);  // May block, and throws.

  std::optional<StateRecord> claims, sync_error;
};

// What the VolumeWatch has last found.
struct Vitals {
  std::optional<Space> space;
  bool is_pool_nearly_full = false, is_pool_full = false;
  bool is_written_by_another = false;  // Until an operator accepts that.
};

class Volume {
 public:
  // `control` is the loop that owns the claims. A `sector_size` of 0 leaves that to the storage.
  // `on_cut_off` is for a Gateway. Throws if a record is damaged.
  Volume(EventLoop& control, const std::shared_ptr<StateFiles>& files,
         std::shared_ptr<Storage> storage, const VolumeRecords& records, Duration grace,
         std::uint32_t sector_size = 0, std::function<void()> on_cut_off = {});

  // For when read-only storage has become writable. Another daemon may have written until then, so
  // the records must have been loaded afresh.
  void take_over_state(const VolumeRecords& records);

  Geometry geometry() const;  // As clients see it.
  // A view for one loop, whose flushes and FUA can be trusted. The volume must outlive it.
  std::unique_ptr<Disk> open(EventLoop& loop);

  Storage& storage() { return *storage_; }
  Gate& gate() { return gate_; }
  SyncQueue& syncs() { return syncs_; }
  Claims& claims() { return claims_; }
  Gateway* gateway() { return gateway_.get(); }  // Null unless several daemons may offer the disk.
  bool stands_by() const { return gateway_ && !gateway_->is_serving(); }
  bool is_cut_off() const { return gateway_ && gateway_->is_cut_off(); }
  void acquire_claim(ClaimRequest request, Claims::Answer answer);

  const Fullness& fullness() const { return fullness_; }
  Vitals vitals;  // Only for the control thread.

 private:
  std::shared_ptr<Storage> storage_;
  std::uint32_t sector_size_;
  Gate gate_;
  RangeLock range_lock_;
  Fullness fullness_;
  SyncQueue syncs_;
  std::shared_ptr<SharedRecord> shared_record_;
  Claims claims_;
  std::unique_ptr<Gateway> gateway_;
};

}  // namespace farblk
