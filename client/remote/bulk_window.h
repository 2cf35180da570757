// Keeps large transfers from queueing up in front of small requests. While small ones are about, it
// lets only as many large bytes be in flight as make them faster. More would merely wait in line,
// in the sockets or at the disk, and that shows as a longer round trip.
#pragma once

#include "core/loop/event_loop.h"

namespace farblk {

class BulkWindow {
 public:
  static constexpr std::uint64_t kSmallestBulk = 32 << 10;

  void on_small_request(TimePoint now) { guarded_until_ = now + kMemory; }
  bool is_open(TimePoint now) const { return in_flight_ < window_ || now >= guarded_until_; }

  // Returns whether the piece has no queue of ours ahead of it.
  bool on_sent(std::uint64_t bytes);
  void on_answered(std::uint64_t bytes, Duration round_trip, bool had_no_queue);
  void on_failed(std::uint64_t bytes) { in_flight_ -= bytes; }

 private:
  static constexpr std::chrono::milliseconds kMemory{100};
  static constexpr std::uint64_t kNarrowest = 128 << 10;

  TimePoint guarded_until_;
  std::uint64_t in_flight_ = 0, window_ = kNarrowest;
  // Means, not minima: a disk whose times scatter must not look like a queue.
  Duration round_trip_{}, unqueued_round_trip_{};
};

}  // namespace farblk
