// Lets reads of a file in tmpfs be sent from its pages, without a copy to a buffer first.
#pragma once

#include <memory>
#include <mutex>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "storage/local/pinned_file.h"

namespace farblk {

// One per file, shared by all threads. The file is mapped only while some loop uses that.
class FileMapper {
 public:
  explicit FileMapper(const PinnedFile& target) : target_(target) {}

  // A mapping of at least `size` bytes from the start, or null if there is no room for one.
  std::shared_ptr<const MappedBytes> map(std::uint64_t size);

 private:
  const PinnedFile& target_;
  std::mutex mutex_;
  // An open of its own, since a mapping keeps the locks of its descriptor alive. It stays open,
  // since a close would undo show_presence().
  std::shared_ptr<const Fd> file_;
  std::weak_ptr<const MappedBytes> latest_;
};

// One loop's hold on the mapping, which it lets go when no read has needed it for a while.
class FileMapping {
 public:
  FileMapping(EventLoop& loop, FileMapper& mapper);

  // Fills in `read.mapped`, unless the file cannot be mapped. The range must lie within the file.
  bool lend(Io& read, std::uint64_t file_size);

 private:
  FileMapper& mapper_;
  // A count of references of its own, so that loops do not contend for one.
  std::shared_ptr<const MappedBytes> whole_;
  bool was_used_ = false, has_failed_ = false;  // Since the last check.
  Timer idle_check_;
};

}  // namespace farblk
