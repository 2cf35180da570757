#pragma once

#include "core/loop/handover.h"
#include "storage/local/file_ring.h"

namespace farblk {

// Takes one loop's direct I/O and uncached reads of one volume to a thread with a ring of its own.
//
// io_uring begins each request on the thread that submits it, and there it can block: on a full
// device queue, on a frozen filesystem, or while it reads the file's extents. What it postpones
// goes to kernel workers, which belong to that thread too. So a stuck volume holds up only this
// one.
class RingLane {
 public:
  RingLane(UringLoop& loop, int file);
  ~RingLane();

  // A job that finishes with EAGAIN needs a plain system call for the rest.
  void submit(FileJob& job);

 private:
  struct Thread;
  void send_batch();
  void on_returned(FileJob& job);
  void stop_if_idle();

  UringLoop& loop_;
  int file_;
  List<FileJob> batch_;
  std::size_t batch_size_ = 0, open_jobs_ = 0;
  bool was_used_ = false;  // Since the last check.
  Handover<FileJob> returns_;
  Task send_batch_;
  Timer idle_check_;
  std::unique_ptr<Thread> thread_;  // Null while the volume is idle.
};

}  // namespace farblk
