// Promise 1, durable when flushed. Linux reports a sync error once per open file, so one sync runs
// at a time, a flush joins only a sync that has not started, and a failure is remembered.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/process/state_file.h"

namespace farblk {

// One per volume, shared by all threads. It outlives its disks.
class SyncQueue {
 public:
  // Both throw if the record of an earlier failure is damaged.
  SyncQueue(StateStore& store, std::string disk_id);
  void load_error();

  // Wraps one loop's view of the storage, so that its flushes and FUA go through this queue.
  std::unique_ptr<Disk> make_durable(EventLoop& loop, std::unique_ptr<Disk> view);

  // The errno value with which every flush fails, or 0.
  int error() const { return error_; }
  void clear_error();

  static std::string record_name(const std::string& disk_id);

 private:
  class DurableDisk;

  void request_sync(DurableDisk& disk, Io& io);
  void on_synced(int result);
  void start_next(std::unique_lock<std::mutex> lock);
  void record(int error);

  StateStore& store_;
  std::string disk_id_;
  std::atomic<int> error_ = 0;
  std::mutex record_mutex_;
  bool error_is_stored_ = false;
  std::mutex mutex_;
  std::vector<DurableDisk*> waiting_;  // For a sync that has not started.
  std::vector<DurableDisk*> covered_;  // By the sync that runs; the first one runs it.
};

}  // namespace farblk
