// The one account of what a mapping's server has answered but not flushed: how much it is, the
// copies for a replay, and a failed flush of which the application has not heard. Every flush is
// entered here and nowhere else, so that the count and the copies cannot disagree.
#pragma once

#include <atomic>
#include <vector>

#include "client/remote/replay_log.h"

namespace farblk {

// Any thread. A write changes only its own queue's cache line here.
class WriteLedger {
 public:
  struct Setup {
    std::size_t queues = 1, replay_memory = 0;
    bool inherits_unflushed_writes = false;
    int inherited_flush_error = 0;
    std::function<void()> on_half_full;          // See ReplayLog.
    std::function<void()> on_owed_error_change;  // So that it can be stored.
  };
  // What a flush covers: all that was answered before it was sent.
  struct FlushMark {
    std::uint64_t bytes = 0;
    ReplayLog::FlushMark copies;
  };

  explicit WriteLedger(Setup setup);

  std::size_t queues() const { return answered_.size(); }
  ReplayLog& copies() { return copies_; }
  const ReplayLog& copies() const { return copies_; }

  void count_write(std::size_t queue, std::uint64_t bytes) { answered_[queue].value += bytes; }
  std::uint64_t answered_bytes() const;
  std::uint64_t unflushed_bytes() const;
  // A write is counted piece by piece and copied as a whole, so a flush may come between the two.
  bool has_unflushed_writes() const {
    return unflushed_bytes() != 0 || copies_.has_unflushed_writes();
  }

  FlushMark before_flush() { return {answered_bytes(), copies_.before_flush()}; }
  void after_flush(FlushMark mark);  // Only if it has succeeded.
  void forget();                     // For when the operator accepts the disk as it is.

  // The application must hear of a failed sync even if only a flush of our own has met it: the
  // server may be a kernel, which says so once, or an operator may clear the error there.
  void note_own_flush(int error);
  int result_of_users_flush(int error);
  int owed_flush_error() const { return std::max(owed_flush_error_.load(), 0); }

 private:
  static constexpr int kTold = -1;  // In place of an error that is owed.

  struct alignas(128) Counter {  // Processors fetch lines of 64 bytes in pairs.
    std::atomic<std::uint64_t> value = 0;
  };

  Counter flushed_;
  std::vector<Counter> answered_;
  ReplayLog copies_;
  std::atomic<int> owed_flush_error_;
  const std::function<void()> on_owed_error_change_;
};

}  // namespace farblk
