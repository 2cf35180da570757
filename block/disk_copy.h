// Copies parts of one disk to the same places on another, many at a time. Zeroes become holes.
#pragma once

#include <deque>

#include "block/disk.h"
#include "core/pool.h"

namespace farblk {

// Belongs to the loop of both disks. Destroy it only when it is idle.
class DiskCopy {
 public:
  static constexpr std::size_t kBufferSize = 16 << 20;  // For a source that has no arena.

  struct Part {
    ByteRange range;        // In whole blocks of both disks. No two that are under way may overlap.
    bool is_zero = false;   // So there is no need to read it.
    bool is_blank = false;  // The target is known to have zeroes there.
  };
  struct Failure {
    int error = 0;
    bool is_of_target = false;
  };

  // `changed` is called after each request that has ended, and must not destroy the copy.
  DiskCopy(Disk& source, Disk& target, bool keeps_allocated, std::function<void()> changed);

  void add(Part part);
  void cancel();  // What has not been written stays so, and nothing more can be added.

  bool is_idle() const { return parts_.empty() && transfers_.in_use() == 0; }
  bool uses_source() const { return reads_ != 0 || !parts_.empty(); }
  std::uint64_t bytes_copied() const { return bytes_copied_; }  // Of those that were read.
  std::uint64_t bytes_left() const { return bytes_left_; }      // Of those that are to be read.
  // It has then cancelled itself.
  const std::optional<Failure>& failure() const { return failure_; }

 private:
  struct Transfer : Io {
    DiskCopy* copy = nullptr;
    Bytes buffer;
    bool is_blank = false;
    std::size_t writes = 0;
  };
  struct Write : Io {
    Transfer* transfer = nullptr;
  };

  void start_transfers();
  void on_read(Transfer& transfer);
  void write(Transfer& transfer, ByteRange range, bool is_zero);
  void on_written(Write& write);
  void note_result(int error, bool is_of_target);
  void end_if_written(Transfer& transfer);

  Disk& source_;
  Disk& target_;
  bool keeps_allocated_;
  std::function<void()> changed_;
  Region own_memory_{kBufferSize};
  Arena own_arena_{own_memory_.bytes()};
  Arena& arena_ = source_.arena() != nullptr ? *source_.arena() : own_arena_;
  std::deque<Part> parts_;
  Pool<Transfer> transfers_;
  Pool<Write> writes_;
  std::size_t reads_ = 0;
  std::uint64_t bytes_copied_ = 0, bytes_left_ = 0;
  bool is_cancelled_ = false;
  std::optional<Failure> failure_;
};

}  // namespace farblk
