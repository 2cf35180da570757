#include "block/gate.h"

#include <algorithm>
#include <utility>

namespace farblk::nbd {

WriteGate::Pass::~Pass() {
  unblock_others();
  const std::lock_guard lock(gate_.mutex_);
  std::erase(gate_.waiters_, this);
}

bool WriteGate::Pass::is_first_or_wait() {
  const std::lock_guard lock(gate_.mutex_);
  if (gate_.blockers_.empty() || gate_.blockers_.front() == this) return true;
  if (std::ranges::find(gate_.waiters_, this) == gate_.waiters_.end()) {
    gate_.waiters_.push_back(this);
  }
  return false;
}

void WriteGate::Pass::block_others(bool has_started_writes) {
  if (std::exchange(is_blocking_, true)) return;
  const std::lock_guard lock(gate_.mutex_);
  auto& blockers = gate_.blockers_;
  blockers.insert(has_started_writes ? blockers.begin() : blockers.end(), this);
  gate_.blocked_ = true;
}

void WriteGate::Pass::unblock_others() {
  if (!std::exchange(is_blocking_, false)) return;
  const std::lock_guard lock(gate_.mutex_);
  std::erase(gate_.blockers_, this);
  gate_.blocked_ = !gate_.blockers_.empty();
  for (const Pass* waiter : std::exchange(gate_.waiters_, {})) waiter->retry_();
}

}  // namespace farblk::nbd
