#pragma once

#include "storage/local/blocking_file.h"
#include "storage/local/file_job.h"

namespace farblk {

// Takes one loop's writes to one volume's page cache to a helper thread, in batches. Such a write
// can wait for the journal, for writeback or for a thaw. One thread is enough, since a filesystem
// lets only one of them into a file at a time.
class WriteLane {
 public:
  WriteLane(EventLoop& loop, BlockingFile file);

  void submit(FileJob& job);

 private:
  struct Writer;
  std::shared_ptr<Writer> writer_;  // Shared with the helper thread while that runs.
  List<FileJob> batch_;
  Task send_batch_;
  Helpers helper_{1};
};

}  // namespace farblk
