#include "core/loop/worker.h"

#include "core/thread.h"

namespace farblk {

Worker::Worker(const std::string& thread_name, std::function<void()> prepare_thread)
    : prepare_thread_(std::move(prepare_thread)),
      standby_(std::make_shared<Standby>(thread_name, [this](std::thread successor) {
        std::exchange(thread_, std::move(successor)).detach();
        run();
      })) {
  loop_.set_standby(*standby_);
  // Until the loop runs, it counts as this thread's.
  std::promise<void> running;
  loop_.post([&] { running.set_value(); });
  thread_ = start_thread(thread_name, [this, keeper = standby_] { run(); });
  running.get_future().wait();
}

void Worker::run() {
  if (prepare_thread_) prepare_thread_();
  if (loop_.run_while_ours()) stopped_.set_value();
}

void Worker::stop() {
  if (!std::exchange(is_running_, false)) return;
  const std::future<void> stopped = stopped_.get_future();
  loop_.stop();
  stopped.wait();
  thread_.join();
  standby_->dismiss();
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
