#pragma once

#include "core/loop/uring_loop.h"
#include "core/pool.h"
#include "storage/local/file_job.h"

namespace farblk {

// Reads and writes one file through a loop's io_uring. Submitting can block that loop, so it must
// be a RingLane's, unless the data is in memory.
class FileRing {
 public:
  // `ended` gets each job with its error set. EAGAIN means that the ring could not do the rest of
  // it, although a plain system call may.
  FileRing(UringLoop& loop, int file, std::function<void(FileJob&)> ended)
      : loop_(loop), file_(file), ended_(std::move(ended)) {}

  enum class Manner : std::uint8_t { usual, on_kernel_thread, without_waiting };
  void submit(FileJob& job, Manner manner = Manner::usual);

 private:
  struct Entry {
    explicit Entry(FileRing& ring);
    FileJob* job = nullptr;
    Manner manner = Manner::usual;
    Operation operation;
  };

  void on_result(Entry& entry, int result);

  UringLoop& loop_;
  int file_;
  std::function<void(FileJob&)> ended_;
  Pool<Entry> entries_;
};

}  // namespace farblk
