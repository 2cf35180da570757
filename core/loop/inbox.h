#pragma once

#include "core/loop/event_loop.h"

namespace farblk {

// For an object on one loop that hears from others. What arrives after its end is dropped.
class LoopInbox {
 public:
  explicit LoopInbox(EventLoop& loop) : loop_(loop) {}

  // Any thread, while the inbox exists.
  void post(std::function<void()> work) const {
    loop_.post([alive = std::weak_ptr(alive_), work = std::move(work)] {
      if (!alive.expired()) work();
    });
  }

 private:
  EventLoop& loop_;
  std::shared_ptr<bool> alive_ = std::make_shared<bool>();
};

}  // namespace farblk
