#pragma once

#include "core/loop/event_loop.h"

namespace farblk {

// Decides when a loop looks out for events in place of sleeping. Waking a thread can take longer
// than a whole request, but polling pays only while events come that fast and the CPU is spare.
class PollingPolicy {
 public:
  // For the programs. A library's loop does not poll.
  static constexpr std::chrono::microseconds kDefaultLimit{100};
  // How often a polling thread offers its CPU to others.
  static constexpr std::chrono::microseconds kYieldInterval{3};

  void set_limit(Duration limit) { limit_ = limit; }
  Duration limit() const { return limit_; }

  // Until when a wait that begins `now` should poll.
  TimePoint poll_until(TimePoint now) const {
    return waits_are_short_ && now >= resumes_at_ ? now + limit_ : now;
  }

  // Twice the limit, since a wait that slept includes the waking.
  void on_waited(Duration time) { waits_are_short_ = time < 2 * limit_; }

  // A thread that kept the CPU for long is busy, and only a sleeper can get it back at once.
  void on_yielded(TimePoint from, TimePoint until) {
    if (until - from > kLongYield) resumes_at_ = until + kPause;
  }

 private:
  static constexpr std::chrono::microseconds kLongYield{500};
  static constexpr std::chrono::milliseconds kPause{50};

  Duration limit_{};
  bool waits_are_short_ = false;
  TimePoint resumes_at_;
};

}  // namespace farblk
