// The event loop on which clients, servers and their callbacks run. See libfarblk(3).
#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "farblk/error.h"

namespace farblk {

// One thread at a time uses a loop and the objects made on it. It must outlive them.
class FARBLK_API Loop {
 public:
  // Throws if the kernel offers no usable io_uring.
  static std::unique_ptr<Loop> create();

  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  virtual ~Loop() = default;

  // Handles events until stop(). It may be called again afterwards.
  virtual void run() = 0;
  // Any thread. Ends the current run(), or the next one.
  virtual void stop() = 0;
  // Any thread. Runs `work` on the loop, in the order posted and never inside this call.
  virtual void post(std::function<void()> work) = 0;
  virtual void after(std::chrono::nanoseconds delay, std::function<void()> work) = 0;

 private:
  friend class EventLoop;
  Loop() = default;
};

}  // namespace farblk
