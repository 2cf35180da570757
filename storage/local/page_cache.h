// Tells which pages of a file are in memory. In tmpfs, they are then neither holes nor in swap.
#pragma once

#include <vector>

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

// Belongs to one loop.
class PageCache {
 public:
  PageCache(const EventLoop& loop, int file) : loop_(loop), file_(file) {}

  // It also says no if the kernel does not tell. The read must lie within the file.
  bool holds(const Io& read, std::uint64_t file_size);
  void forget() { stretches_.clear(); }  // After pages were removed.

 private:
  // Asking costs a system call, as much as the read itself. So a busy part of the file is asked
  // about as a whole, and the answer is believed for a moment.
  struct Stretch {
    std::uint64_t number = 0;
    TimePoint forgotten_at;
    std::uint32_t reads = 0;
    bool is_cached = false;
  };

  bool ask_kernel(std::uint64_t offset, std::uint64_t length);

  const EventLoop& loop_;
  int file_;
  bool is_told_ = true;
  std::vector<Stretch> stretches_;  // By their number, modulo the size. Empty until the first read.
};

}  // namespace farblk
