#pragma once

#include "core/loop/uring_loop.h"
#include "storage/local/blocking_file.h"
#include "storage/local/file_job.h"

namespace farblk {

// Makes one loop's plain system calls of one kind to one volume, one after the other. The loop's
// own thread makes them while they are quick, and a helper thread for a while after they were not.
class CallLane final : DiskCaller {
 public:
  // `may_be_quick` says no if the calls that are due now are known to wait.
  CallLane(UringLoop& loop, const BlockingFile& file, BlockingFile::Patience patience,
           std::function<bool()> may_be_quick);

  void submit(FileJob& job);
  bool would_call_in_place() { return standby() != nullptr; }

 private:
  class Line;
  bool call() override;
  Standby* standby();

  UringLoop& loop_;
  const BlockingFile& file_;
  std::function<bool()> may_be_quick_;
  List<FileJob> due_;
  std::shared_ptr<Line> line_;
};

}  // namespace farblk
