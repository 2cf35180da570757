// Memory for I/O.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "core/list.h"
#include "farblk/types.h"

namespace farblk {

class ElasticMemory;

inline constexpr std::size_t kPageSize = 4096;

// Whether the range lies within `size`. A sum could wrap.
constexpr bool fits(std::uint64_t offset, std::uint64_t length, std::uint64_t size) {
  return offset <= size && length <= size - offset;
}

inline bool contains(ConstBytes outer, ConstBytes inner) {
  const auto start = reinterpret_cast<std::uintptr_t>(outer.data());
  return fits(reinterpret_cast<std::uintptr_t>(inner.data()) - start, inner.size(), outer.size());
}

inline bool is_all_zero(ConstBytes bytes) {
  return bytes.empty() || (bytes[0] == std::byte{0} &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// Zeroed, page-aligned memory that costs nothing until it is touched.
class Region {
 public:
  explicit Region(std::size_t size);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  Bytes bytes() const { return bytes_; }

 private:
  Bytes bytes_;
};

// Gives the pages of a Region back to the system; they read as zeroes. Not for registered memory.
void discard_pages(Bytes bytes);

// Lends out runs of pages from memory that someone else owns, always the lowest that fits, so that
// a light load stays within a few pages that are warm in the cache.
class Arena {
 public:
  // Waits in line for memory. Destroying it leaves the line.
  class Waiter : public ListNode {
   public:
    // Time to try again. Called from inside release(), so it should only schedule the attempt.
    virtual void on_memory_available() = 0;

   protected:
    ~Waiter() = default;
  };

  // With `resident`, pages that the system is slow to deliver count as taken, unless nothing else
  // is.
  explicit Arena(Bytes memory, ElasticMemory* resident = nullptr);

  // Empty if there is no such run. `size` is above zero.
  Bytes allocate(std::size_t size);
  // The same, but first come, first served, so that small requests cannot starve a large one. On
  // failure `waiter` is in line until it succeeds or calls leave().
  Bytes allocate(std::size_t size, Waiter& waiter);
  void leave(Waiter& waiter);
  void release(Bytes bytes);

  bool has_waiters() const { return !waiters_.empty(); }
  std::size_t capacity() const { return memory_.size(); }
  std::size_t in_use() const { return pages_in_use_ * kPageSize; }

 private:
  std::size_t find(std::size_t page, bool used, std::size_t limit) const;
  void mark(std::size_t page, std::size_t count, bool used);
  void wake_first();

  Bytes memory_;
  ElasticMemory* resident_;
  std::vector<std::uint64_t> used_;  // A bit per page.
  std::size_t lowest_free_ = 0;      // No page below this one is free.
  std::size_t pages_in_use_ = 0;
  List<Waiter> waiters_;
};

}  // namespace farblk
