#include "storage/local/job_line.h"

#include <sys/eventfd.h>

namespace farblk {

bool JobLine::claim_or_add(List<FileJob>& jobs) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(is_served_, true)) return true;
  if (!jobs.empty() && sleepers_bell_ >= 0) eventfd_write(std::exchange(sleepers_bell_, -1), 1);
  queue_.splice(jobs);
  return false;
}

void JobLine::release() {
  const std::lock_guard lock(mutex_);
  is_served_ = false;
}

void JobLine::hand_to_helper(List<FileJob>& jobs) {
  queue_.splice(jobs);
  self_ = shared_from_this();
  helper_.submit(*this);
}

void JobLine::carry_on(List<FileJob>& jobs, List<FileJob>& ended) {
  {
    const std::lock_guard lock(mutex_);
    self_ = shared_from_this();
    jobs.splice(queue_);
    queue_.splice(jobs);
  }
  returns_.send(ended);
  run();
}

void JobLine::run() {
  List<FileJob> jobs;
  List<FileJob> ended;
  for (std::shared_ptr<JobLine> last_reference; !last_reference;) {
    {
      const std::lock_guard lock(mutex_);
      jobs.splice(queue_);
      // Before the last answers, so that the requests which follow them find the line free.
      is_served_ = !jobs.empty() || has_started_jobs();
      if (!is_served_) last_reference = std::move(self_);
    }
    returns_.send(ended);
    if (!last_reference) serve(jobs, ended);
  }
}

void JobLine::sleep_on(int bell) {
  std::unique_lock lock(mutex_);
  if (!queue_.empty()) return;
  sleepers_bell_ = bell;
  lock.unlock();
  eventfd_t count = 0;
  eventfd_read(bell, &count);
  lock.lock();
  sleepers_bell_ = -1;
}

}  // namespace farblk
