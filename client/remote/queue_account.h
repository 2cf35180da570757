// All that the queues of a mapping share while they carry I/O. A read or a write changes only its
// own queue's cache line.
//
// A round lasts from an open of the export until any queue has trouble. The server begins the next
// one only when all requests of the last have ended, so it is a fence for every queue at once.
#pragma once

#include <atomic>
#include <cstdint>

#include "client/remote/failure_record.h"
#include "client/remote/write_ledger.h"

namespace farblk {

inline constexpr std::size_t kMostMappingQueues = 64;

// Only its queue's thread counts, which needs no locked instruction. Any thread may read it.
class RequestCount {
 public:
  void count() { total_.store(total() + 1, std::memory_order_relaxed); }
  std::uint64_t total() const { return total_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> total_ = 0;
};

// Any thread.
class QueueAccount {
 public:
  explicit QueueAccount(WriteLedger::Setup setup) : ledger_(std::move(setup)) {}
  std::size_t queues() const { return ledger_.queues(); }

  void begin_round(std::uint64_t round) { round_ = round; }
  void end_round(std::uint64_t round) { round_.compare_exchange_strong(round, 0); }
  // Round 0 is that of a queue without others, and never ends.
  bool has_ended(std::uint64_t round) const { return round != 0 && round != round_; }

  // After counting a write, a queue must check that its round has not ended. Then whoever ends the
  // round and asks for unflushed writes cannot miss one that gets answered.
  WriteLedger& ledger() { return ledger_; }
  const WriteLedger& ledger() const { return ledger_; }
  FailureRecord& failures() { return failures_; }

  std::uint64_t disk_size() const { return disk_size_; }
  void set_disk_size(std::uint64_t size) { disk_size_ = size; }

 private:
  WriteLedger ledger_;
  std::atomic<std::uint64_t> round_ = 0, disk_size_ = 0;
  FailureRecord failures_;
};

}  // namespace farblk
