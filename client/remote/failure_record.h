#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

// Remembers that a mapping's requests fail, so that its status can say so. Any thread.
class FailureRecord {
 public:
  struct Failure {
    IoKind kind{};
    int error = 0;
    TimePoint first, last;
  };

  // A success pays one atomic load while nothing fails.
  void note(IoKind kind, int error, bool is_from_disk, TimePoint now) {
    if (error != 0) return note_failure(kind, error, is_from_disk, now);
    if ((failing_kinds_.load(std::memory_order_relaxed) & bit_of(kind)) != 0)
      failing_kinds_ &= ~bit_of(kind);
  }
  // The latest failure, if it is recent, or the disk has not done that kind of request since.
  std::optional<Failure> current(TimePoint now) const;
  void forget_passing_ones();  // Those that the disk is not known to repeat.
  void clear();

 private:
  static unsigned bit_of(IoKind kind) { return 1U << static_cast<unsigned>(kind); }
  void note_failure(IoKind kind, int error, bool is_from_disk, TimePoint now);
  bool is_current(TimePoint now) const;

  std::atomic<unsigned> failing_kinds_ = 0;
  mutable std::mutex mutex_;
  std::optional<Failure> latest_;
};

}  // namespace farblk
