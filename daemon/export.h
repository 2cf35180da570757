// What the daemon offers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/disk_meter.h"
#include "daemon/claims.h"
#include "daemon/storage/storage.h"
#include "daemon/sync_queue.h"

namespace farblk {

// One file or device, whatever it is exported as. Shared by all threads.
class Volume {
 public:
  // `control` is the loop that owns the claims. Throws if the stored state is damaged.
  Volume(EventLoop& control, StateStore& store, std::shared_ptr<Storage> storage, Duration grace)
      : storage_(std::move(storage)),
        syncs_(store, storage_->id()),
        claims_(control, store, storage_->id(), storage_->cache_id(), grace) {
    if (!storage_->geometry().read_only) claims_.take_over();
  }

  // Once storage that was read-only is writable: another daemon may have written meanwhile.
  void take_over_state() {
    syncs_.load_error();
    claims_.take_over();
  }

  // A view for one loop that keeps promise 1. The volume must outlive it.
  std::unique_ptr<Disk> open(EventLoop& loop) {
    return syncs_.make_durable(loop, storage_->open(loop));
  }

  Storage& storage() { return *storage_; }
  SyncQueue& syncs() { return syncs_; }
  Claims& claims() { return claims_; }

 private:
  std::shared_ptr<Storage> storage_;
  SyncQueue syncs_;
  Claims claims_;
};

// Does not change once it is published.
struct Export {
  std::string name;
  bool read_only = false;
  bool shared = false;
  std::shared_ptr<Volume> volume;
  std::shared_ptr<DiskMeter> meter = std::make_shared<DiskMeter>();

  // The volume's view, counted for this export.
  std::unique_ptr<Disk> open(EventLoop& loop) const {
    return std::make_unique<MeteredDisk>(loop, volume->open(loop), meter);
  }
};

// The exports as a peer may see them. Any thread; find() may block, so it is kept off the workers.
class ExportCatalog {
 public:
  // Null if there is none, or the peer is not allowed: the two must look the same. Throws if it
  // is there for the peer, but cannot be opened just now.
  virtual std::shared_ptr<const Export> find(const std::string& name, const Peer& peer,
                                             const std::string& session_name) = 0;
  virtual std::vector<std::shared_ptr<const Export>> list(const Peer& peer) = 0;
  // Whether the export is still offered, and to this peer.
  virtual bool allows(const Export& offer, const Peer& peer) = 0;

 protected:
  ~ExportCatalog() = default;
};

}  // namespace farblk
