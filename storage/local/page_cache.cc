#include "storage/local/page_cache.h"

#include <unistd.h>

#include <algorithm>

namespace farblk {
namespace {

// Of cachestat(2), which the C library does not wrap. It has one number on all architectures.
constexpr long kCachestatCall = 451;
struct CacheRange {
  std::uint64_t offset = 0, length = 0;
};
struct CacheCounts {
  std::uint64_t cached = 0, dirty = 0, writeback = 0, evicted = 0, recently_evicted = 0;
};

constexpr std::uint64_t kStretchSize = 2 << 20;
constexpr std::size_t kStretches = 1024;
constexpr std::uint32_t kReadsOfBusyStretch = 4;
constexpr std::chrono::milliseconds kStretchMemory{100};

}  // namespace

bool PageCache::holds(const Io& read, std::uint64_t file_size) {
  if (!is_told_) return false;
  const std::uint64_t offset = read.offset;
  const std::uint64_t length = read.length;
  const std::uint64_t number = offset / kStretchSize;
  const std::uint64_t begin = number * kStretchSize;
  if (offset + length > begin + kStretchSize) return ask_kernel(offset, length);
  stretches_.resize(kStretches);
  Stretch& stretch = stretches_[number % kStretches];
  if (stretch.number != number || loop_.now() >= stretch.forgotten_at) {
    stretch = {.number = number, .forgotten_at = loop_.now() + kStretchMemory};
  }
  if (++stretch.reads == kReadsOfBusyStretch) {
    stretch.is_cached = ask_kernel(begin, std::min(kStretchSize, file_size - begin));
  }
  return stretch.is_cached || ask_kernel(offset, length);
}

bool PageCache::ask_kernel(std::uint64_t offset, std::uint64_t length) {
  static const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  const std::uint64_t pages = (offset + length - 1) / page - offset / page + 1;
  CacheRange range{offset, length};
  CacheCounts counts;
  // It needs Linux 6.5, and refuses for a file that we may not write to.
  is_told_ = syscall(kCachestatCall, file_, &range, &counts, 0) == 0;
  return counts.cached == pages;
}

}  // namespace farblk
