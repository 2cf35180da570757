#pragma once

#include "block/disk.h"
#include "core/fd.h"
#include "core/loop/offload.h"

namespace farblk {

// A file as the target of a DiskCopy. It takes writes and zeroes, on helper threads.
class FileDisk final : public Disk {
 public:
  enum class Mode : std::uint8_t { write, compare };
  static constexpr int kDiffers = EILSEQ;  // A comparison's error.

  // The file must stay open for as long as this exists. Destroy it only when it is idle.
  FileDisk(EventLoop& loop, const Fd& file, std::uint64_t size, Mode mode);

  Geometry geometry() const override { return {.size = size_}; }
  void submit(Io& io) override;
  std::uint64_t first_difference() const { return first_difference_; }  // About there.

 private:
  int file_;
  Fd direct_file_;  // The same, past the page cache, if its filesystem allows that.
  std::uint64_t size_;
  Mode mode_;
  std::uint64_t first_difference_ = UINT64_MAX;
  Offloader helpers_;
};

}  // namespace farblk
