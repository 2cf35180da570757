// Makes flushes trustworthy. Linux reports a sync error only once, and may then drop the pages. So
// one sync runs at a time, a flush joins only a sync that has not started, and a failure sticks.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/process/record_writer.h"

namespace farblk {

// One per volume, shared by all threads. It outlives its disks.
class SyncQueue {
 public:
  SyncQueue(EventLoop& control, std::shared_ptr<StateFiles> files, std::string disk_id);
  // On the control loop. Takes the stored record of a failure, and throws if it is damaged.
  void load_error(const std::optional<StateRecord>& stored);

  // Wraps one loop's view of the storage, so that its flushes and FUA go through this queue.
  std::shared_ptr<Disk> make_durable(EventLoop& loop, std::shared_ptr<Disk> view);

  // The errno value with which every flush fails, or 0.
  int error() const { return error_; }
  std::uint64_t failures() const { return failures_; }  // On the control loop.
  void clear_error(Done done);                          // On the control loop.

  static std::string record_name(const std::string& disk_id);

 private:
  class DurableDisk;

  void request_sync(DurableDisk& disk, Io& io);
  void on_synced(int result);
  void start_next(std::unique_lock<std::mutex> lock);
  void answer_covered(int result);
  void record_then_answer(int error);
  void store_error(const std::function<void()>& ended);

  EventLoop& control_;
  std::string disk_id_;
  std::atomic<int> error_ = 0;
  std::uint64_t failures_ = 0;  // On the control loop, like the record.
  RecordWriter record_;
  Timer store_again_;
  std::mutex mutex_;
  std::vector<DurableDisk*> waiting_;  // For a sync that has not started.
  std::vector<DurableDisk*> covered_;  // By the sync that runs; the first one runs it.
};

}  // namespace farblk
