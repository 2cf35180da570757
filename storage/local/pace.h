#pragma once

#include <sys/resource.h>

#include <atomic>
#include <optional>

#include "core/loop/standby.h"

namespace farblk {

// Finds out whether a disk makes its callers wait. One thread at a time may measure.
class Pace {
 public:
  static constexpr std::chrono::milliseconds kSlowCall{1};

  bool is_slow(TimePoint now) const { return now < slow_until_.load(std::memory_order_relaxed); }
  // So slow that the standby may have had to step in.
  bool gets_stuck(TimePoint now) const {
    return now < stuck_until_.load(std::memory_order_relaxed);
  }

  // A call also takes long if its thread loses the CPU, and that says nothing about the disk. To
  // tell the two apart costs a system call, so it is done only once a call has taken long.
  template <class Calls>
  void measure(TimePoint began, Calls calls) {
    const auto sleeps = began < suspect_until_ ? std::optional(sleeps_so_far()) : std::nullopt;
    const TimePoint ended = calls();
    if (ended - began < kSlowCall) return;
    suspect_until_ = ended + kSuspicion;
    if (!sleeps || *sleeps == sleeps_so_far()) return;
    slow_until_ = ended + kProbation;
    if (ended - began >= Standby::kPatience / 2)
      stuck_until_ = ended + std::min<Duration>(2 * (ended - began), kProbation);
  }

 private:
  static constexpr std::chrono::seconds kSuspicion{3}, kProbation{1};

  static long sleeps_so_far() {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  }

  TimePoint suspect_until_;
  std::atomic<TimePoint> slow_until_ = TimePoint(), stuck_until_ = TimePoint();
};

}  // namespace farblk
