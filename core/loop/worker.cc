#include "core/loop/worker.h"

#include <future>

#include "core/thread.h"

namespace farblk {

Worker::Worker(const std::string& thread_name)
    : loop_(Loop::create()), thread_(start_thread(thread_name, [this] { loop_->run(); })) {
  // Until the loop runs, it counts as this thread's.
  std::promise<void> running;
  loop_->post([&] { running.set_value(); });
  running.get_future().wait();
}

void Worker::stop() {
  if (!thread_.joinable()) return;
  loop_->stop();
  thread_.join();
}

void run_on(EventLoop& loop, const std::function<void()>& work) {
  if (loop.is_this_thread()) {
    work();
    return;
  }
  const auto task = std::make_shared<std::packaged_task<void()>>(work);
  auto result = task->get_future();
  loop.post([task] { (*task)(); });
  result.get();
}

}  // namespace farblk
