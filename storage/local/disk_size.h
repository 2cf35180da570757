// The size of a file or block device, which others may change behind our back. Any thread.
#pragma once

#include <atomic>
#include <optional>

#include "storage/local/pinned_file.h"

namespace farblk {

class DiskSize {
 public:
  // Throws if it cannot be measured. The target and the file must outlive it.
  DiskSize(const PinnedFile& target, int file, std::uint32_t block_size);

  std::uint64_t known() const { return known_.load(std::memory_order_relaxed); }
  std::uint64_t measure() const;  // Throws.
  void set(std::uint64_t size) { known_ = size; }

  // Lowers known() if the disk has shrunk. A write must ask first: past the end of a file, it would
  // make the file grow again, with zeroes where data was.
  void look_for_shrink();
  // What the size was before it shrank; 0 if it has not, or if the operator has accepted that.
  std::uint64_t before_shrink() const { return before_shrink_; }
  void accept_shrink() { before_shrink_ = 0; }

 private:
  std::optional<std::uint64_t> try_to_measure() const;

  const PinnedFile& target_;
  int file_;
  std::uint32_t block_size_;
  std::atomic<std::uint64_t> known_;
  std::atomic<std::uint64_t> before_shrink_ = 0;
};

}  // namespace farblk
