#include "daemon/storage/slow_lane.h"

#include <system_error>

#include "core/log.h"

namespace farblk {
namespace {

constexpr std::size_t kMaxLaneThreads = 4;

void hand_back(SlowLane::Job& job, int error) {
  job.loop->post([&job, error] { job.finish(error); });
}

}  // namespace

SlowLane::~SlowLane() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wakeup_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void SlowLane::submit(Job& job) {
  const std::lock_guard lock(mutex_);
  if (threads_.size() <= open_jobs_ && threads_.size() < kMaxLaneThreads) add_thread();
  if (threads_.empty()) return hand_back(job, ENOMEM);
  ++open_jobs_;
  queue_.push_back(job);
  wakeup_.notify_one();
}

void SlowLane::add_thread() {
  try {
    threads_.emplace_back([this] { serve(); });
  } catch (const std::system_error& error) {
    log::warning("cannot start a storage thread: {}; raise the limit on tasks", error.what());
  }
}

void SlowLane::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    wakeup_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
    Job* job = queue_.pop_front();
    if (job == nullptr) return;
    lock.unlock();
    const int error = file_.advance(*job->io, job->progress);
    lock.lock();
    if (error == 0 && job->progress < job->io->length) {
      queue_.push_back(*job);  // Behind the others, so that a huge one starves none.
    } else {
      --open_jobs_;
      hand_back(*job, error);
    }
  }
}

}  // namespace farblk
