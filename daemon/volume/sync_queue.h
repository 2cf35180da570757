// Makes flushes trustworthy. Linux reports a sync error only once to each open of a file, and may
// then drop the pages. So each of the storage's lanes runs one sync at a time, a flush joins only a
// sync that has not started, syncs are answered in the order of their start, and a failure sticks.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/process/record_writer.h"
#include "storage/storage.h"

namespace farblk {

// One per volume, shared by all threads. It outlives its disks.
class SyncQueue {
 public:
  // `count_lanes` is Storage::sync_lanes().
  SyncQueue(EventLoop& control, std::shared_ptr<StateStore> store, std::string disk_id,
            std::function<std::size_t()> count_lanes);
  // On the control loop. Takes the stored record of a failure, and throws if it is damaged.
  void load_error(const std::optional<StateRecord>& stored);

  // Wraps one loop's view of the storage, so that its flushes and FUA go through this queue.
  std::unique_ptr<Disk> make_durable(EventLoop& loop, std::unique_ptr<Disk> view);

  // The errno value with which every flush fails, or 0.
  int error() const { return error_; }
  void clear_error(Done done);  // On the control loop.

  static std::string record_name(const std::string& disk_id);

 private:
  class DurableDisk;

  struct Sync : Io {
    SyncQueue* queue = nullptr;
    std::vector<DurableDisk*> covered;  // The first one runs it. Empty while the lane is free.
    bool has_ended = false;             // And its failure is recorded.
  };

  void request_sync(DurableDisk& disk, Io& io);
  Sync* free_lane();
  void start_next(std::unique_lock<std::mutex> lock);
  void on_synced(Sync& sync);
  void record_then_answer(Sync& sync);
  void answer_in_order(Sync& sync);

  EventLoop& control_;
  std::function<std::size_t()> count_lanes_;
  std::string disk_id_;
  std::atomic<int> error_ = 0;
  std::uint64_t failures_ = 0;  // On the control loop, like the record.
  RecordWriter record_;
  std::mutex mutex_;
  std::vector<DurableDisk*> waiting_;  // For a sync that has not started.
  std::array<Sync, kMostSyncLanes> lanes_;
  std::vector<Sync*> unanswered_;  // Oldest first.
  // The first that has failed. The others would report that again after the operator has cleared
  // it.
  Sync* only_lane_ = nullptr;
};

}  // namespace farblk
