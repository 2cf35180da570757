// Memory that is given back while it is not needed, for a thread that must not wait for it to
// return. Under a filesystem, a mapping's writes are how the system frees memory. If they needed a
// page first, each would wait for the other.
#pragma once

#include <atomic>
#include <chrono>

#include "core/list.h"
#include "farblk/types.h"

namespace farblk {

// Keeps the start of a Region resident. A thread of the process fetches more, ahead of the need.
class ElasticMemory : ListNode {
 public:
  static constexpr std::size_t kReserve = 1 << 20;  // Always resident.
  static constexpr std::chrono::milliseconds kPatience{250};
  static constexpr std::chrono::seconds kShrinkInterval{1};  // For its users.

  explicit ElasticMemory(Bytes memory);  // Throws if that thread cannot be started.
  ~ElasticMemory();

  // Any thread. Whether the first `size` bytes can be used without a page fault. If the system
  // has not delivered them within kPatience, this says no at once until it does.
  bool reach(std::size_t size);
  // Gives back what has not been reached since the last call. The first `in_use` bytes stay, and
  // nobody may reach for more meanwhile.
  void shrink(std::size_t in_use);

 private:
  class Fetcher;
  friend List<ElasticMemory>;
  std::size_t with_headroom(std::size_t size) const;

  const Bytes memory_;
  std::atomic<std::size_t> resident_, wanted_, most_reached_ = 0;
  bool is_overdue_ = false;  // Under the fetcher's mutex, like all changes of the first two.
};

// Returns once the pages are there, or cannot be had.
void make_resident(Bytes bytes);

}  // namespace farblk
