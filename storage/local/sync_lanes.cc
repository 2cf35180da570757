#include "storage/local/sync_lanes.h"

#include <fcntl.h>

#include <algorithm>

#include "storage/local/probes.h"

namespace farblk {

SyncLanes::SyncLanes(const Target& target, int file)
    : target_(target), file_(file), may_open_more_(reports_errors_to_each_open(target)) {}

std::size_t SyncLanes::count() {
  are_more_wanted_ = true;
  return count_;
}

int SyncLanes::sync(std::size_t lane) {
  if (lane != 0) return fdatasync(others_[lane - 1].get()) == 0 ? 0 : errno;
  // A new open misses an error that someone else has seen already. So the opens come first, and
  // count only once the first lane has shown that there was none.
  std::size_t opened = count_;
  if (are_more_wanted_ && std::exchange(may_open_more_, false)) {
    while (opened < kMostSyncLanes && (others_[opened - 1] = target_.open(O_RDONLY))) ++opened;
  }
  if (fdatasync(file_) != 0) return errno;
  count_ = opened;
  return 0;
}

}  // namespace farblk
