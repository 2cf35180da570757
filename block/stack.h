// The filters between a disk and its users, in the one order that is right. From the top:
//
//   gate            holds writes back, and makes them wait for room
//   throttle        behind the gate, so that what it delays has not started
//   meter           counts the time in storage, and not that in line
//   change marker   for a snapshot that is compared with others
//   trim guard
//   write-through
//   durability      the daemon's sync queue, or a mapping's replay log
//   room watch      beneath the sync queue: a sync that finds no room has lost data
//   floor           where writes are tracked, and the storage can be exchanged
//   sectors         if the storage's own blocks will not do
#pragma once

#include "block/filters/change_marker.h"
#include "block/filters/disk_meter.h"
#include "block/filters/range_lock.h"
#include "block/filters/room_watch.h"
#include "block/filters/throttle.h"
#include "block/gate.h"
#include "block/write_tracker.h"

namespace farblk {

// One for each disk, shared by all its users, queues and threads. It must outlive their views.
class Stack {
 public:
  using Filter = std::function<std::shared_ptr<Disk>(EventLoop&, std::shared_ptr<Disk>)>;
  struct Base {
    std::function<std::shared_ptr<Disk>(EventLoop&)> open;
    std::uint32_t sector_size = 0;  // 0 leaves that to the disk.
  };
  struct Setup {
    Base base;
    bool is_on_storage = false;  // And not on a server, which has a room watch and a floor itself.
    Filter durability;           // Optional, like the next.
    const std::atomic<bool>* writes_through = nullptr;
  };
  // What may differ between the users of one disk. A filter whose pointer is null is left out.
  struct Use {
    std::string label;  // For the log.
    Duration slow_request{};
    RoomLine::Policy room_policy;
    std::shared_ptr<Throttle> throttle;
    std::shared_ptr<DiskMeter> meter;
    std::shared_ptr<const std::atomic<bool>> no_trim;
    bool syncs_each_write = false;
    std::vector<Comparison> comparisons;
  };

  explicit Stack(Setup setup) : setup_(std::move(setup)) {}

  // Both are called on `loop`, and may throw.
  std::unique_ptr<GatedDisk> open(EventLoop& loop, Use use);
  // From the durability filter down. It passes the gate by, so it is not for another's writes.
  std::shared_ptr<Disk> open_ungated(EventLoop& loop);

  // Puts every view on another storage with the same contents. Only in a standstill, which must
  // last until `done` has run, on any thread. By then, no view refers to the old storage.
  void rebuild(Base base, std::function<void()> done);

  Gate& gate() { return gate_; }
  const Gate& gate() const { return gate_; }
  WriteTracker& tracker() { return tracker_; }  // Only on a storage.
  const Fullness& fullness() const { return fullness_; }

 private:
  class Floor;

  std::shared_ptr<Disk> open_base(EventLoop& loop);

  Setup setup_;
  Gate gate_;
  RangeLock range_lock_;
  Fullness fullness_;
  WriteTracker tracker_;
  std::mutex mutex_;  // For the floors and the base.
  std::vector<Floor*> floors_;
};

}  // namespace farblk
