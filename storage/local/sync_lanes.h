// The descriptors on which a file is synced. Linux reports a failed writeback once to each open of
// a file, so syncs on separate opens can overlap without one hiding a failure from another.
#pragma once

#include <array>
#include <atomic>

#include "storage/local/target.h"
#include "storage/storage.h"

namespace farblk {

// Any thread, but one at a time in each lane.
class SyncLanes {
 public:
  SyncLanes(const Target& target, int file);  // May block.

  // The lanes beyond the first take descriptors, so they are opened only after this was asked.
  std::size_t count();
  int sync(std::size_t lane);  // Blocks. Returns 0 or an errno value.

 private:
  const Target& target_;
  int file_;
  bool may_open_more_;
  std::atomic<bool> are_more_wanted_ = false;
  std::atomic<std::size_t> count_ = 1;
  std::array<Fd, kMostSyncLanes - 1> others_;
};

}  // namespace farblk
