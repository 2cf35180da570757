#pragma once

#include "core/loop/event_loop.h"

namespace farblk {

// Keeps one mapping's outage limit. An outage is any time in which the mapping cannot send I/O:
// no path is up, or the export is not open. A mapping begins in one.
class OutageClock {
 public:
  // `expired` is called when an outage has lasted for the limit.
  OutageClock(EventLoop& loop, std::chrono::milliseconds limit,
              std::chrono::milliseconds path_timeout, std::function<void()> expired)
      : loop_(loop),
        limit_(bounded(limit)),
        // However short the limit, a request can outlast the failure of one path among several.
        patience_(std::max<Duration>(limit_, 2 * path_timeout)),
        expiry_(loop, [this, expired = std::move(expired)] {
          is_past_limit_ = true;
          expired();
        }) {
    set_outage(true);
  }

  // So that it can be added to a time.
  static Duration bounded(std::chrono::milliseconds limit) {
    return std::min<std::chrono::milliseconds>(limit, kAsGoodAsForever);
  }

  void set_outage(bool is_outage) {
    if (std::exchange(is_outage_, is_outage) == is_outage) return;
    began_ = loop_.now();
    is_past_limit_ = false;
    is_outage ? expiry_.start(limit_) : expiry_.cancel();
  }
  bool is_outage() const { return is_outage_; }
  bool is_past_limit() const { return is_past_limit_; }

  // For a request that is admitted now. It is never earlier than that of an earlier request.
  TimePoint deadline() const { return (is_outage_ ? began_ : loop_.now()) + patience_; }
  TimePoint latest_deadline(TimePoint admitted) const { return admitted + patience_; }

 private:
  static constexpr std::chrono::years kAsGoodAsForever{100};

  EventLoop& loop_;
  Duration limit_, patience_;
  bool is_outage_ = false, is_past_limit_ = false;
  TimePoint began_;
  Timer expiry_;
};

}  // namespace farblk
