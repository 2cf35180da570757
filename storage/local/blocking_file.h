// The operations on a file or block device as plain system calls, which may block.
#pragma once

#include "block/disk.h"
#include "storage/local/disk_size.h"

namespace farblk {

struct FileTraits {
  bool is_device = false;
  bool device_zeroes = false;  // Without being sent the zeroes.
  // Devices discard and zero only whole units, and the page cache drops only whole pages.
  std::uint32_t device_unit = kPageSize;
};

// Any thread. Each call returns 0 or an errno value.
class BlockingFile {
 public:
  BlockingFile(int file, FileTraits traits, DiskSize& size)
      : file_(file), traits_(traits), size_(size) {}

  // Without patience, a read that the page cache cannot serve ends with EAGAIN.
  enum class Patience : std::uint8_t { none, waits };

  // Carries out the part of `io` that starts `progress` bytes in, and counts `progress` up. A large
  // request takes several calls, so that it never holds the thread or the inode's lock for long.
  int advance(Io& io, std::uint64_t& progress, Patience patience = Patience::waits) const;
  int descriptor() const { return file_; }

 private:
  struct Range {
    std::uint64_t offset = 0, length = 0;
    std::uint64_t end() const { return offset + length; }
  };

  int transfer(IoKind kind, std::byte* data, Range range) const;
  int read_cached(std::byte* data, Range range) const;
  int allocate(int mode, Range range) const;
  Range whole_units(Range range) const;
  int trim(Range range) const;
  int zero(const Io& io, Range range) const;
  int zero_file_quickly(bool no_hole, Range range) const;
  int zero_device_quickly(const Io& io, Range range) const;
  int write_zeroes(Range range) const;
  int map_extents(Io& io) const;

  int file_;
  FileTraits traits_;
  DiskSize& size_;
};

}  // namespace farblk
