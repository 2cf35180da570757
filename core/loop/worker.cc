#include "core/loop/worker.h"

#include <pthread.h>

#include <csignal>
#include <future>

namespace farblk {

Worker::Worker(const std::string& thread_name) : loop_(Loop::create()) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::error_code failure;
  try {
    thread_ = std::thread([this] { loop_->run(); });
  } catch (const std::system_error& error) {
    failure = error.code();
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure)
    throw Error(failure.value(), "cannot start a thread", {}, "raise the limit on tasks");
  pthread_setname_np(thread_.native_handle(), thread_name.substr(0, 15).c_str());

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
