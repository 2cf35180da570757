#pragma once

#include "core/loop/system_loop.h"
#include "storage/local/blocking_file.h"
#include "storage/local/file_job.h"

namespace farblk {

// Keeps many of one loop's requests in flight on one volume's device: direct I/O, and reads that
// miss the cache. They use the DiskRing of the loop's own thread while the loop serves no other
// disk and submitting is quick, and otherwise that of a helper thread.
class RingLane final : DiskCaller {
 public:
  // `may_use_loop` must be false if the loop's thread makes other calls to this volume meanwhile.
  // It might get stuck in one, and so might the requests in its ring.
  RingLane(SystemLoop& loop, const BlockingFile& file, bool may_use_loop);

  // A job that finishes with EAGAIN needs a plain system call for the rest.
  void submit(FileJob& job);

 private:
  class Line;
  bool call() override;
  bool untie() override;
  bool advance_in_place(bool until_idle);

  SystemLoop& loop_;
  const bool may_use_loop_;
  List<FileJob> due_;
  std::shared_ptr<Line> line_;
};

}  // namespace farblk
