#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "core/loop/event_loop.h"

namespace farblk {

// A thread that runs a loop of its own, with all signals blocked.
class Worker {
 public:
  explicit Worker(const std::string& thread_name);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  EventLoop& loop() { return EventLoop::of(*loop_); }
  // Runs what was posted, then joins. The caller may then destroy what lived on the loop.
  void stop();

 private:
  std::unique_ptr<Loop> loop_;
  std::thread thread_;
};

// Runs `work` on a running loop, waits for it and passes on its exception. Only a control thread
// may wait for a worker, never the reverse.
void run_on(EventLoop& loop, const std::function<void()>& work);

}  // namespace farblk
