#pragma once

#include "core/fd.h"
#include "core/loop/ring.h"
#include "storage/local/file_job.h"

namespace farblk {

// A thread's io_uring for reads and writes that wait for the device. Only that thread can complete
// them, and submitting one can block it: on a full device queue, on a frozen filesystem, or while
// the file's extents are read. So it must have requests for only one volume at a time.
class DiskRing {
 public:
  // Null if there is none to be had.
  static DiskRing* of_this_thread();
  DiskRing();

  // Starts all `jobs`, and waits for none. A job that ends with EAGAIN needs a plain system call
  // for the rest.
  void advance(int file, List<FileJob>& jobs, List<FileJob>& ended);
  // Ends all `jobs` in one system call, with EAGAIN if the page cache lacks their data. The ring
  // must be idle.
  void read_cached(int file, List<FileJob>& jobs, List<FileJob>& ended);
  void await_news() const;
  bool is_idle() const { return most_steps_ == 0; }
  bool has_news() { return ring_.needs_entering() || io_uring_cq_ready(ring_.get()) > 0; }
  // An eventfd that is written to when it has news.
  const std::shared_ptr<const Fd>& bell() const { return bell_; }

 private:
  void start(int file, List<FileJob>& jobs, int most, int flags);

  std::shared_ptr<const Fd> bell_;
  Ring ring_;
  std::size_t most_steps_ = 0;  // That the jobs in flight may still take.
};

}  // namespace farblk
