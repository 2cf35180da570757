// Knows how old a view's requests are, and logs those that take long.
#pragma once

#include <atomic>
#include <string>

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

inline constexpr std::chrono::seconds kDefaultSlowRequest{5};

class RequestWatch {
 public:
  struct Entry : ListNode {
    const Io* io = nullptr;
    TimePoint since;
  };
  // Names what a request is waiting for, such as "the disk".
  using Locate = std::function<std::string_view(const Entry&)>;

  RequestWatch(EventLoop& loop, Locate locate)
      : loop_(loop), locate_(std::move(locate)), next_look_(loop, [this] { report(); }) {}

  // From now on, a request that is older than `limit` is logged once, under `label`.
  void report_after(Duration limit, std::string label) {
    limit_ = limit;
    label_ = std::move(label);
  }

  void add(Entry& entry, const Io& io) {
    entry.io = &io;
    entry.since = loop_.now();
    unreported_.push_back(entry);
    publish_oldest();
    if (limit_ != Duration() && !next_look_.is_running()) next_look_.start(limit_);
  }
  void remove(Entry& entry) {
    entry.unlink();
    publish_oldest();
  }

  // When the oldest request came, or TimePoint::max(). Any thread.
  TimePoint oldest() const { return oldest_.load(std::memory_order_relaxed); }

 private:
  void publish_oldest() {
    List<Entry>& older = reported_.empty() ? unreported_ : reported_;
    oldest_.store(older.empty() ? TimePoint::max() : older.front().since,
                  std::memory_order_relaxed);
  }
  void report();

  EventLoop& loop_;
  Locate locate_;
  Duration limit_{};
  std::string label_;
  List<Entry> reported_, unreported_;  // Each has its oldest first.
  std::atomic<TimePoint> oldest_ = TimePoint::max();
  Timer next_look_;
};

}  // namespace farblk
