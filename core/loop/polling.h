#pragma once

#include "core/loop/event_loop.h"

namespace farblk {

// Decides when a loop looks out for events in place of sleeping. That spares a wake-up, which can
// take longer than a whole request. It pays only under a load that asks again as soon as it has its
// answer. Any other load comes at its own pace, and polling for it would merely burn CPU time.
class PollingPolicy {
 public:
  // For the programs. A library's loop does not poll.
  static constexpr std::chrono::microseconds kDefaultLimit{25};
  // How often a polling thread offers its CPU to others.
  static constexpr std::chrono::microseconds kYieldInterval{3};
  // So many short waits in a row hardly ever happen by chance.
  static constexpr int kShortWaitsNeeded = 16;

  void set_limit(Duration limit) { limit_ = limit; }
  Duration limit() const { return limit_; }

  // Until when a wait that begins `now` should poll.
  TimePoint poll_until(TimePoint now) const {
    return short_waits_ >= kShortWaitsNeeded && now >= resumes_at_ ? now + limit_ : now;
  }

  // Twice the limit, since a wait that slept includes the waking.
  void on_waited(Duration time) {
    short_waits_ = time < 2 * limit_ ? std::min(short_waits_ + 1, kShortWaitsNeeded) : 0;
  }

  // This keeps the polls that find nothing within a twentieth of the time.
  void on_polled_in_vain(TimePoint now) { resumes_at_ = std::max(resumes_at_, now + 20 * limit_); }

  // A thread that kept the CPU for long is busy, and only a sleeper can get it back at once.
  void on_yielded(TimePoint from, TimePoint until) {
    if (until - from > kLongYield) resumes_at_ = until + kPause;
  }

 private:
  static constexpr std::chrono::microseconds kLongYield{500};
  static constexpr std::chrono::milliseconds kPause{50};

  Duration limit_{};
  int short_waits_ = 0;
  TimePoint resumes_at_;
};

}  // namespace farblk
