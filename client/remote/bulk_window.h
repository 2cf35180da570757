// Keeps large transfers from queueing up in front of small requests. While small ones are about, it
// lets only as many large bytes be in flight as make them faster. More would merely wait in line,
// in the sockets or at the disk, and that shows as a longer round trip.
#pragma once

#include "core/loop/event_loop.h"

namespace farblk {

class BulkWindow {
 public:
  static constexpr std::uint64_t kSmallestBulk = 32 << 10;
  // After this long, it forgets a small request, and transfers that get no answer. Those may be on
  // a path that has failed, and must not hold up the rest.
  static constexpr std::chrono::milliseconds kMemory{100};

  struct Transfer {
    std::uint64_t bytes = 0;
    TimePoint sent_at;
    bool had_no_queue = false;
  };

  void on_small_request(TimePoint now) { small_request_at_ = now; }
  bool is_open(TimePoint now) const;
  Transfer on_sent(std::uint64_t bytes, TimePoint now);
  void on_ended(const Transfer& transfer, bool has_succeeded, TimePoint now);

 private:
  static constexpr std::uint64_t kNarrowest = 128 << 10;

  void adjust(const Transfer& transfer, TimePoint now);

  TimePoint small_request_at_ = TimePoint::min(), moved_at_, next_probe_;
  TimePoint counts_from_;  // What was sent earlier is not in in_flight_.
  std::uint64_t in_flight_ = 0, window_ = kNarrowest;
  // Means, not minima: a disk whose times scatter must not look like a queue.
  Duration round_trip_{}, unqueued_round_trip_{};
  Duration shortest_round_trip_ = kMemory;
};

}  // namespace farblk
