// Reads what the page cache has, without ever starting I/O: starting it can block.
#pragma once

#include "block/disk.h"

namespace farblk {

class PageCache {
 public:
  explicit PageCache(int file);

  // Whether read() is safe for this request. A read near the edge of what is cached makes the
  // kernel read ahead, so one that `may_be_streaming` also needs the pages far beyond it.
  bool holds(const Io& read, bool may_be_streaming, std::uint64_t file_size) const;
  // Returns how many bytes it could read.
  std::uint64_t read(Io& io) const;

 private:
  enum class Method : std::uint8_t { none, just_read, ask_first };
  static Method method_for(int file);
  bool has_pages(std::uint64_t offset, std::uint64_t length) const;

  int file_;
  Method method_;
};

}  // namespace farblk
