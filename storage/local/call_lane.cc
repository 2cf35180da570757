#include "storage/local/call_lane.h"

#include "storage/local/disk_ring.h"
#include "storage/local/job_line.h"

namespace farblk {

class CallLane::Line final : public JobLine {
 public:
  Line(EventLoop& loop, const BlockingFile& file, BlockingFile::Patience patience)
      : JobLine(loop), file_(file), patience_(patience) {}

  // It stops early when answers should leave, which also lets the loop see to others.
  void make_calls(List<FileJob>& jobs, List<FileJob>& ended, TimePoint began,
                  std::uint64_t most_bytes) {
    pace.measure(began, [&] {
      if (patience_ == BlockingFile::Patience::none && read_together(jobs, ended))
        return std::chrono::steady_clock::now();
      TimePoint now;
      std::uint64_t bytes = 0;
      do {
        FileJob& job = jobs.front();
        bytes += job.io->length;
        job.error = file_.advance(*job.io, job.progress, patience_);
        (job.is_unfinished() ? jobs : ended).push_back(job);
        now = std::chrono::steady_clock::now();
      } while (!jobs.empty() && bytes < most_bytes && now - began < Pace::kSlowCall);
      return now;
    });
  }

 private:
  // For a small read, the system call costs as much as the copy.
  bool read_together(List<FileJob>& jobs, List<FileJob>& ended) {
    constexpr std::uint64_t kLargest = 32 << 10;
    constexpr int kFewest = 3, kMost = 64;
    int count = 0;
    for (const FileJob& job : jobs) {
      if (job.io->length > kLargest || ++count == kMost) break;
    }
    DiskRing* const ring = count >= kFewest ? DiskRing::of_this_thread() : nullptr;
    if (ring == nullptr) return false;
    List<FileJob> batch;
    while (count-- > 0) batch.push_back(jobs.front());
    ring->read_cached(file_.descriptor(), batch, ended);
    return true;
  }

  void serve(List<FileJob>& jobs, List<FileJob>& ended) override {
    // Answers go back together, which spares the loop wake-ups, but not so late that it runs dry.
    constexpr std::uint64_t kBytesPerReturn = 64 << 10;
    make_calls(jobs, ended, std::chrono::steady_clock::now(), kBytesPerReturn);
  }

  const BlockingFile& file_;
  BlockingFile::Patience patience_;
};

CallLane::CallLane(SystemLoop& loop, const BlockingFile& file, BlockingFile::Patience patience,
                   Judge suits_loop)
    : DiskCaller(&file),
      loop_(loop),
      suits_loop_(std::move(suits_loop)),
      line_(std::make_shared<Line>(loop, file, patience)) {}

void CallLane::submit(FileJob& job) {
  due_.push_back(job);
  ++due_count_;
  loop_.schedule(*this);
}

Standby* CallLane::standby() {
  return suits_loop_(due_count_, line_->pace) ? loop_.standby() : nullptr;
}

bool CallLane::call() {
  constexpr std::uint64_t kBytesPerCall = 1 << 20;
  Line& line = *line_;
  Standby* const cover = standby();
  due_count_ = 0;
  if (!line.claim_or_add(due_)) return true;
  if (cover == nullptr) {
    line.hand_to_helper(due_);
    return true;
  }
  List<FileJob> jobs;
  List<FileJob> ended;
  jobs.splice(due_);
  const TimePoint now = std::chrono::steady_clock::now();
  if (!cover->cover(now, [&] { line.make_calls(jobs, ended, now, kBytesPerCall); })) {
    line.carry_on(jobs, ended);
    return false;
  }
  line.release();
  while (FileJob* job = jobs.pop_front()) submit(*job);
  while (FileJob* job = ended.pop_front()) job->finish();
  return true;
}

}  // namespace farblk
