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

PageCache::PageCache(int file) : file_(file), method_(method_for(file)) {}

PageCache::Method PageCache::method_for(int file) {
  if (!nowait_reads_start_io()) return Method::just_read;
  // The kernel may refuse to tell, as it does for a file that we may not write to.
  return count_cached_pages(file, {0, 1}) ? Method::ask_first : Method::none;
}

bool PageCache::has_pages(std::uint64_t offset, std::uint64_t length) const {
  static const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  const std::uint64_t pages = (offset + length - 1) / page - offset / page + 1;
  return count_cached_pages(file_, {offset, length}) == pages;
}

bool PageCache::holds(const Io& read, bool may_be_streaming, std::uint64_t file_size) const {
  if (method_ != Method::ask_first) return method_ == Method::just_read;
  return has_pages(read.offset, read.length) &&
         (!may_be_streaming ||
          has_pages(std::min(read.offset + read.length + kLookAhead, file_size - 1), 1));
}

std::uint64_t PageCache::read(Io& io) const {
  const iovec buffer{io.data, io.length};
  return std::max<ssize_t>(preadv2(file_, &buffer, 1, static_cast<off_t>(io.offset), RWF_NOWAIT),
                           0);
}

}  // namespace farblk
