#pragma once

#include <atomic>

#include "storage/local/blocking_file.h"
#include "storage/local/file_job.h"

namespace farblk {

// A volume's helper threads, for what may take long on any disk, such as a discard. Any thread may
// submit.
class SlowLane {
 public:
  explicit SlowLane(BlockingFile file) : file_(file) {}

  // The job's run() must call serve().
  void submit(FileJob& job);
  void serve(FileJob& job);
  bool is_idle() const { return open_jobs_.load(std::memory_order_relaxed) == 0; }
  // Counts the jobs that may have taken pages out of the file.
  std::uint64_t erasures() const { return erasures_.load(std::memory_order_relaxed); }

 private:
  static constexpr std::size_t kMostThreads = 4;

  BlockingFile file_;
  std::atomic<std::size_t> open_jobs_ = 0;
  std::atomic<std::uint64_t> erasures_ = 0;
  Helpers helpers_{kMostThreads};
};

}  // namespace farblk
