#include "storage/local/page_cache.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>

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

// Beyond the largest window of read-ahead in common use.
constexpr std::uint64_t kLookAhead = 32 << 20;

constexpr std::uint64_t kStretchSize = 2 << 20;
constexpr std::size_t kStretches = 1024;
constexpr std::uint32_t kReadsOfBusyStretch = 4;
constexpr std::chrono::milliseconds kStretchMemory{100};

std::optional<std::uint64_t> count_cached_pages(int file, CacheRange range) {
  CacheCounts counts;
  if (syscall(kCachestatCall, file, &range, &counts, 0) != 0) return std::nullopt;
  return counts.cached;
}

// From Linux 6.12 on, a read that misses the cache starts I/O even with RWF_NOWAIT.
bool nowait_reads_start_io() {
  utsname system{};
  return uname(&system) != 0 || strverscmp(system.release, "6.12") >= 0;
}

}  // namespace

CacheMethod probe_cache_method(int file, bool is_in_memory) {
  if (!is_in_memory) {
    // Some filesystems, such as FUSE, have no reads that do not wait. This one is past the end.
    std::byte sample{};
    const iovec buffer{&sample, 1};
    if (preadv2(file, &buffer, 1, INT64_MAX - 1, RWF_NOWAIT) < 0 && errno == EOPNOTSUPP)
      return CacheMethod::none;
    if (!nowait_reads_start_io()) return CacheMethod::just_read;
  }
  // The kernel may refuse to tell, as it does for a file that we may not write to.
  return count_cached_pages(file, {0, 1}) ? CacheMethod::ask_first : CacheMethod::none;
}

bool PageCache::holds(const Io& read, bool may_be_streaming, std::uint64_t file_size) {
  if (method_ != CacheMethod::ask_first) return method_ == CacheMethod::just_read;
  if (!fits(read.offset, read.length, file_size)) return false;  // The file has shrunk.
  const std::uint64_t far_ahead = std::min(read.offset + read.length + kLookAhead, file_size - 1);
  return is_cached(read.offset, read.length, file_size) &&
         (!may_be_streaming || is_cached(far_ahead, 1, file_size));
}

bool PageCache::is_cached(std::uint64_t offset, std::uint64_t length, std::uint64_t file_size) {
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

bool PageCache::ask_kernel(std::uint64_t offset, std::uint64_t length) const {
  static const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  const std::uint64_t pages = (offset + length - 1) / page - offset / page + 1;
  return count_cached_pages(file_, {offset, length}) == pages;
}

}  // namespace farblk
