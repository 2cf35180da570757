#pragma once

#include <mutex>

#include "core/loop/handover.h"
#include "storage/local/file_job.h"
#include "storage/local/pace.h"

namespace farblk {

// The part of a lane that other threads may touch. One thread at a time serves it: the loop's for
// one round of calls, or another until no job is left.
class JobLine : public Helpers::Job, public std::enable_shared_from_this<JobLine> {
 public:
  explicit JobLine(EventLoop& loop) : returns_(loop, [](FileJob& job) { job.finish(); }) {}
  virtual ~JobLine() = default;

  // For the loop. Either the caller is to serve the line now, or `jobs` go to the thread that does.
  [[nodiscard]] bool claim_or_add(List<FileJob>& jobs);
  // One of these three follows a claim.
  void release();
  void hand_to_helper(List<FileJob>& jobs);
  void carry_on(List<FileJob>& jobs, List<FileJob>& ended);  // For a thread that has lost its loop.

  Pace pace;

 protected:
  // Moves some of `jobs` to `ended`, or waits until there is more to do.
  virtual void serve(List<FileJob>& jobs, List<FileJob>& ended) = 0;
  virtual bool has_started_jobs() const { return false; }
  // Sleeps until this eventfd is written to, which a new job does as well.
  void sleep_on(int bell);

 private:
  void run() final;

  Handover<FileJob> returns_;
  Helpers helper_{1};
  std::mutex mutex_;
  List<FileJob> queue_;
  bool is_served_ = false;
  int sleepers_bell_ = -1;
  std::shared_ptr<JobLine> self_;  // While another thread serves it, since that outlasts the jobs.
};

}  // namespace farblk
