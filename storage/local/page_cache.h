// Tells which reads the page cache can serve without starting I/O: starting it can block.
#pragma once

#include <vector>

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

enum class CacheMethod : std::uint8_t {
  none,       // There is no safe way, so every read goes to another thread.
  just_read,  // A read with RWF_NOWAIT starts no I/O.
  ask_first,
};
CacheMethod probe_cache_method(int file, bool is_in_memory);  // May block.

// Belongs to one loop.
class PageCache {
 public:
  PageCache(const EventLoop& loop, int file, CacheMethod method)
      : loop_(loop), file_(file), method_(method) {}

  // Whether the loop may try this read itself, with RWF_NOWAIT. A read near the edge of what is
  // cached makes the kernel read ahead, so one that `may_be_streaming` also needs a page far
  // beyond.
  bool holds(const Io& read, bool may_be_streaming, std::uint64_t file_size);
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

  bool is_cached(std::uint64_t offset, std::uint64_t length, std::uint64_t file_size);
  bool ask_kernel(std::uint64_t offset, std::uint64_t length) const;

  const EventLoop& loop_;
  int file_;
  CacheMethod method_;
  std::vector<Stretch> stretches_;  // By their number, modulo the size. Empty until the first read.
};

}  // namespace farblk
