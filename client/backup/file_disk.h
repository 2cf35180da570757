#pragma once

#include "block/disk.h"
#include "core/loop/offload.h"

namespace farblk {

// A file as the target of a DiskCopy. It takes writes and zeroes, on helper threads.
class FileDisk final : public Disk {
 public:
  enum class Mode : std::uint8_t { write, compare };
  static constexpr int kDiffers = EILSEQ;  // A comparison's error.

  // The file must stay open for as long as this exists. Destroy it only when it is idle.
  FileDisk(EventLoop& loop, int file, std::uint64_t size, Mode mode)
      : file_(file), size_(size), mode_(mode), helpers_(loop, 4) {}

  Geometry geometry() const override { return {.size = size_}; }
  void submit(Io& io) override;
  std::uint64_t first_difference() const { return first_difference_; }  // About there.

 private:
  int file_;
  std::uint64_t size_;
  Mode mode_;
  std::uint64_t first_difference_ = UINT64_MAX;
  Offloader helpers_;
};

}  // namespace farblk
