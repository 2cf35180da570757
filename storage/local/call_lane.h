#pragma once

#include "core/loop/system_loop.h"
#include "storage/local/blocking_file.h"
#include "storage/local/file_job.h"
#include "storage/local/pace.h"

namespace farblk {

// Makes one loop's plain system calls of one kind to one volume, one after the other. The loop's
// own thread makes them while they are quick, and a helper thread for a while after they were not.
class CallLane final : DiskCaller {
 public:
  // Gets the number of calls that are due, and says no if a helper should make them.
  using Judge = std::function<bool(std::size_t count, const Pace&)>;
  CallLane(SystemLoop& loop, const BlockingFile& file, BlockingFile::Patience patience,
           Judge suits_loop);

  void submit(FileJob& job);
  bool would_call_in_place() { return standby() != nullptr; }

 private:
  class Line;
  bool call() override;
  Standby* standby();

  SystemLoop& loop_;
  Judge suits_loop_;
  List<FileJob> due_;
  std::size_t due_count_ = 0;
  std::shared_ptr<Line> line_;
};

}  // namespace farblk
