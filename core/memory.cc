#include "core/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "core/elastic_memory.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::size_t kWordBits = 64;

std::size_t pages_for(std::size_t size) { return (size + kPageSize - 1) / kPageSize; }

}  // namespace

Region::Region(std::size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw Error(errno, "cannot allocate " + format_size(size));
  // Where huge pages are the default, one touched slot would cost 2 MiB.
  madvise(memory, size, MADV_NOHUGEPAGE);
  bytes_ = {static_cast<std::byte*>(memory), size};
}

Region::~Region() { munmap(bytes_.data(), bytes_.size()); }

void discard_pages(Bytes bytes) { madvise(bytes.data(), bytes.size(), MADV_DONTNEED); }

Arena::Arena(Bytes memory, ElasticMemory* resident)
    : memory_(memory.first(memory.size() / kPageSize * kPageSize)),
      resident_(resident),
      used_(memory.size() / kPageSize / kWordBits + 1) {}

// The first page in [page, limit) that is in the given state, or `limit`.
std::size_t Arena::find(std::size_t page, bool used, std::size_t limit) const {
  while (page < limit) {
    const std::uint64_t word = used ? used_[page / kWordBits] : ~used_[page / kWordBits];
    if (const std::uint64_t rest = word >> page % kWordBits; rest != 0) {
      return std::min(page + std::countr_zero(rest), limit);
    }
    page += kWordBits - page % kWordBits;
  }
  return limit;
}

void Arena::mark(std::size_t page, std::size_t count, bool used) {
  while (count > 0) {
    const std::size_t bits = std::min(count, kWordBits - page % kWordBits);
    const std::uint64_t mask = ~std::uint64_t{0} >> (kWordBits - bits) << page % kWordBits;
    std::uint64_t& word = used_[page / kWordBits];
    FARBLK_CHECK((word & mask) == (used ? 0 : mask));
    word ^= mask;
    page += bits;
    count -= bits;
  }
}

Bytes Arena::allocate(std::size_t size) {
  FARBLK_CHECK(size > 0);
  const std::size_t count = pages_for(size);
  const std::size_t total = memory_.size() / kPageSize;
  lowest_free_ = find(lowest_free_, false, total);
  for (std::size_t first = lowest_free_; fits(first, count, total);) {
    const std::size_t end = find(first, true, first + count);
    if (end == first + count) {
      if (resident_ != nullptr && !resident_->reach(end * kPageSize) && pages_in_use_ != 0) break;
      mark(first, count, true);
      pages_in_use_ += count;
      return memory_.subspan(first * kPageSize, size);
    }
    first = find(end, false, total);
  }
  return {};
}

Bytes Arena::allocate(std::size_t size, Waiter& waiter) {
  const bool is_first = waiters_.empty() || &waiters_.front() == &waiter;
  const Bytes bytes = is_first ? allocate(size) : Bytes();
  if (!bytes.empty()) {
    leave(waiter);
  } else if (!waiter.is_linked()) {
    waiters_.push_back(waiter);
  }
  return bytes;
}

void Arena::leave(Waiter& waiter) {
  if (!waiter.is_linked()) return;
  waiter.unlink();
  wake_first();
}

void Arena::release(Bytes bytes) {
  if (bytes.empty()) return;
  FARBLK_CHECK(contains(memory_, bytes));
  const std::size_t first = (bytes.data() - memory_.data()) / kPageSize;
  mark(first, pages_for(bytes.size()), false);
  pages_in_use_ -= pages_for(bytes.size());
  lowest_free_ = std::min(lowest_free_, first);
  wake_first();
}

void Arena::wake_first() {
  if (!waiters_.empty()) waiters_.front().on_memory_available();
}

}  // namespace farblk
