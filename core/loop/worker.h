#pragma once

#include <functional>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "core/loop/system_loop.h"

namespace farblk {

// A thread that runs a loop of its own, with all signals blocked. If it gets stuck in a call to a
// disk, its Standby takes its place.
class Worker {
 public:
  // `prepare_thread` runs on each thread before that runs the loop.
  explicit Worker(const std::string& thread_name, std::function<void()> prepare_thread = {});
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  EventLoop& loop() { return loop_; }
  // Runs what was posted, then joins. The caller may then destroy what lived on the loop.
  void stop();

 private:
  void run();

  SystemLoop loop_;
  std::function<void()> prepare_thread_;
  std::shared_ptr<Standby> standby_;
  std::promise<void> stopped_;
  bool is_running_ = true;
  std::thread thread_;  // It belongs to the loop while that runs.
};

// Runs `work` on a running loop, waits for it and passes on its exception. Only a control thread
// may wait for a worker, never the reverse.
void run_on(EventLoop& loop, const std::function<void()>& work);

}  // namespace farblk
