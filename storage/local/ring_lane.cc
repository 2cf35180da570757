#include "storage/local/ring_lane.h"

#include "storage/local/disk_ring.h"
#include "storage/local/job_line.h"

namespace farblk {

class RingLane::Line final : public JobLine {
 public:
  Line(EventLoop& loop, int file) : JobLine(loop), file_(file) {}

  void advance(DiskRing& ring, List<FileJob>& jobs, List<FileJob>& ended, TimePoint began) {
    pace.measure(began, [&] {
      ring.advance(file_, jobs, ended);
      return std::chrono::steady_clock::now();
    });
    has_started_jobs_ = !ring.is_idle();
  }

  void drain(DiskRing& ring, List<FileJob>& ended) {
    for (List<FileJob> none; !ring.is_idle();) {
      ring.await_news();
      advance(ring, none, ended, std::chrono::steady_clock::now());
    }
  }

 private:
  void serve(List<FileJob>& jobs, List<FileJob>& ended) override {
    DiskRing* const ring = DiskRing::of_this_thread();
    if (ring == nullptr) {
      for (FileJob& job : jobs) job.error = EAGAIN;
      return ended.splice(jobs);
    }
    if (jobs.empty()) sleep_on(ring->bell()->get());
    advance(*ring, jobs, ended, std::chrono::steady_clock::now());
  }
  bool has_started_jobs() const override { return has_started_jobs_; }

  int file_;
  bool has_started_jobs_ = false;
};

RingLane::RingLane(SystemLoop& loop, const BlockingFile& file, bool may_use_loop)
    : DiskCaller(&file),
      loop_(loop),
      may_use_loop_(may_use_loop),
      line_(std::make_shared<Line>(loop, file.descriptor())) {}

void RingLane::submit(FileJob& job) {
  due_.push_back(job);
  loop_.schedule(*this);
}

bool RingLane::call() {
  const bool is_tied = loop_.is_tied_to(*this);
  if (due_.empty() && !(is_tied && DiskRing::of_this_thread()->has_news())) return true;
  const bool stays = may_use_loop_ && loop_.serves_one_disk() &&
                     !line_->pace.is_slow(loop_.now()) && loop_.standby() != nullptr;
  if (is_tied && !stays) return untie();
  if (!line_->claim_or_add(due_)) return true;
  const DiskRing* ring = stays ? DiskRing::of_this_thread() : nullptr;
  if (ring != nullptr && loop_.tie(*this, ring->bell())) return advance_in_place(false);
  line_->hand_to_helper(due_);
  return true;
}

bool RingLane::untie() {
  if (!due_.empty()) loop_.schedule(*this);
  List<FileJob> none;
  FARBLK_CHECK(line_->claim_or_add(none));
  return advance_in_place(true);
}

// The standby that was there for the first request is still there: it leaves only with the loop.
bool RingLane::advance_in_place(bool until_idle) {
  Line& line = *line_;
  DiskRing& ring = *DiskRing::of_this_thread();
  List<FileJob> jobs;
  List<FileJob> ended;
  if (!until_idle) jobs.splice(due_);
  const TimePoint now = std::chrono::steady_clock::now();
  if (!loop_.standby()->cover(now, [&] {
        line.advance(ring, jobs, ended, now);
        if (until_idle) line.drain(ring, ended);
      })) {
    line.carry_on(jobs, ended);
    return false;
  }
  line.release();
  if (ring.is_idle()) loop_.forget_tie();
  while (FileJob* job = ended.pop_front()) job->finish();
  return true;
}

}  // namespace farblk
