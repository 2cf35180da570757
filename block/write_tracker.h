// Notes which parts of a disk have changed, while that is being copied.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "block/disk.h"

namespace farblk {

// Any thread. While it is off, a request pays one atomic load for it.
//
// A write is noted when it has ended, and the copier takes a range before it reads that. So
// whatever a read may have missed is noted again, and neither has to wait for the other.
class WriteTracker {
 public:
  WriteTracker();
  ~WriteTracker();

  // At first, all of the disk counts as changed. `block_size` is the largest of the copy's disks.
  void start(std::uint64_t size, std::uint32_t block_size);
  void stop();
  std::uint64_t grain() const { return grain_; }  // Ranges are rounded to it.

  // For each request that has ended, even with an error.
  void note(const Io& io) {
    if (is_on_) note_while_on(io);
  }
  bool take_sign_of_use() { return is_in_use_.exchange(false); }  // By any read or write.

  void mark(ByteRange range);
  // The first changed range from `offset` on, which then counts as unchanged. It has at most
  // `longest` bytes, or one grain, and may include short unchanged stretches.
  std::optional<ByteRange> take(std::uint64_t offset, std::uint64_t longest);
  std::uint64_t changed_bytes() const;

 private:
  struct Bits;

  void note_while_on(const Io& io);

  std::atomic<bool> is_on_ = false, is_in_use_ = false;
  mutable std::mutex mutex_;
  std::uint64_t size_ = 0, grain_ = 0;
  std::unique_ptr<Bits> bits_;
};

}  // namespace farblk
