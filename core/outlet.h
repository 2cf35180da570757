#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

namespace farblk {

// Passes text to a reader that may stop reading, such as the far end of a pipe, without holding up
// the writer. It has a thread of its own, which lasts as long as the process. Any thread may write.
class Outlet {
 public:
  // `deliver` runs on that thread, and may block. Throws if the thread cannot start.
  explicit Outlet(std::function<void(const std::string&)> deliver);

  // While the reader keeps up, the text is delivered when this returns, so that a crash loses none
  // of it. Otherwise it is queued. Returns false if it was dropped because the queue is full.
  bool write(std::string text);
  void drain(std::chrono::milliseconds patience);

 private:
  struct Queue;
  std::shared_ptr<Queue> queue_;
};

}  // namespace farblk
