// One file or device, whatever it is exported as. Shared by all threads.
#pragma once

#include <memory>

#include "block/range_lock.h"
#include "daemon/volume/claims.h"
#include "daemon/volume/sync_queue.h"
#include "storage/storage.h"

namespace farblk {

class Volume {
 public:
  // `control` is the loop that owns the claims. A `sector_size` of 0 leaves that to the storage.
  // Throws if the stored state is damaged.
  Volume(EventLoop& control, StateStore& store, std::shared_ptr<Storage> storage, Duration grace,
         std::uint32_t sector_size = 0);

  // Once storage that was read-only is writable: another daemon may have written meanwhile.
  void take_over_state();

  Geometry geometry() const;  // As clients see it.
  // A view for one loop that keeps promise 1. The volume must outlive it.
  std::unique_ptr<Disk> open(EventLoop& loop);

  Storage& storage() { return *storage_; }
  SyncQueue& syncs() { return syncs_; }
  Claims& claims() { return claims_; }

 private:
  void rename_records(const std::string& former_id);

  StateStore& store_;
  std::shared_ptr<Storage> storage_;
  std::uint32_t sector_size_;
  RangeLock range_lock_;
  SyncQueue syncs_;
  Claims claims_;
};

}  // namespace farblk
