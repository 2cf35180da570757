#include "storage/local/slow_lane.h"

#include <system_error>

#include "core/log.h"
#include "core/loop/worker.h"

namespace farblk {
namespace {

constexpr std::size_t kMaxLaneThreads = 4;

void hand_back(SlowLane::Job& job, int error) {
  job.loop->post([&job, error] { job.finish(error); });
}

// For lanes that cannot start a thread when they first need one. A shortage of tasks must not fail
// a request, least of all a flush, whose failure would mean that data is lost.
EventLoop& spare_thread() {
  static Worker spare("farblkd-spare");
  return spare.loop();
}

}  // namespace

SlowLane::SlowLane(BlockingFile file) : file_(file), spare_(spare_thread()) {}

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
  ++open_jobs_;
  if (threads_.empty()) return spare_.post([this, &job] { serve_whole(job); });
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

void SlowLane::serve_whole(Job& job) {
  int error = file_.advance(*job.io, job.progress);
  while (error == 0 && job.progress < job.io->length) error = file_.advance(*job.io, job.progress);
  --open_jobs_;
  hand_back(job, error);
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
