// All that the queues of a mapping share while they carry I/O. A read or a write changes only its
// own queue's cache line.
//
// A round lasts from an open of the export until any queue has trouble. The server begins the next
// one only when all requests of the last have ended, so it is a fence for every queue at once.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

#include "client/remote/failure_record.h"

namespace farblk {

inline constexpr std::size_t kMostMappingQueues = 64;

// Any thread.
class QueueAccount {
 public:
  QueueAccount(std::size_t queues, bool inherits_unflushed_writes) : answered_(queues) {
    if (inherits_unflushed_writes) count_write(0, 1);  // Of unknown size.
  }
  std::size_t queues() const { return answered_.size(); }

  void begin_round(std::uint64_t round) { round_ = round; }
  void end_round(std::uint64_t round) { round_.compare_exchange_strong(round, 0); }
  // Round 0 is that of a queue without others, and never ends.
  bool has_ended(std::uint64_t round) const { return round != 0 && round != round_; }

  // The queue must check after this that its round has not ended. Then whoever ends the round and
  // asks has_unflushed_writes() cannot miss a write that gets answered.
  void count_write(std::size_t queue, std::uint64_t bytes) { answered_[queue].value += bytes; }
  // In bytes. For a flush to take before it is sent, and to pass to on_flushed() if it succeeds.
  std::uint64_t answered_writes() const {
    std::uint64_t sum = 0;
    for (const Counter& counter : answered_) sum += counter.value;
    return sum;
  }
  void on_flushed(std::uint64_t writes) {
    std::uint64_t before = flushed_.value;
    while (before < writes && !flushed_.value.compare_exchange_weak(before, writes)) {
    }
  }
  std::uint64_t unflushed_bytes() const {
    const std::uint64_t flushed = flushed_.value;  // First, so that it is never the greater.
    return answered_writes() - flushed;
  }
  bool has_unflushed_writes() const { return unflushed_bytes() != 0; }

  // The application must hear of a failed sync even if only a flush of our own has met it: the
  // server may be a kernel, which says so once, or an operator may clear the error there.
  void note_own_flush(int error) {
    int expected = error != 0 ? 0 : kTold;
    owed_flush_error_.compare_exchange_strong(expected, error);
  }
  int result_of_users_flush(int error) {
    const int owed = owed_flush_error_.exchange(error != 0 ? kTold : 0);
    return error != 0 ? error : std::max(owed, 0);
  }

  FailureRecord& failures() { return failures_; }

  std::uint64_t disk_size() const { return disk_size_; }
  void set_disk_size(std::uint64_t size) { disk_size_ = size; }

 private:
  static constexpr int kTold = -1;  // In place of an error that is owed.

  struct alignas(128) Counter {  // Processors fetch lines of 64 bytes in pairs.
    std::atomic<std::uint64_t> value = 0;
  };

  std::atomic<std::uint64_t> round_ = 0, disk_size_ = 0;
  std::vector<Counter> answered_;
  Counter flushed_;
  std::atomic<int> owed_flush_error_ = 0;
  FailureRecord failures_;
};

}  // namespace farblk
