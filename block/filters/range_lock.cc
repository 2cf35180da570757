#include "block/filters/range_lock.h"

namespace farblk {
namespace {

bool conflict(const RangeLock::Holder& one, const RangeLock::Holder& other) {
  return (one.is_exclusive || other.is_exclusive) && one.begin < other.end && other.begin < one.end;
}

}  // namespace

bool RangeLock::acquire(Holder& holder) {
  const std::lock_guard lock(mutex_);
  line_.push_back(holder);
  if (holder.is_exclusive) ++exclusive_count_;
  holder.waits_ = exclusive_count_ != 0 && must_wait(holder);
  if (holder.waits_) ++waiting_count_;
  return !holder.waits_;
}

void RangeLock::release(Holder& holder) {
  const std::lock_guard lock(mutex_);
  holder.unlink();
  if (holder.is_exclusive) --exclusive_count_;
  if (waiting_count_ == 0) return;
  for (Holder& next : line_) {
    if (!next.waits_ || !conflict(holder, next) || must_wait(next)) continue;
    next.waits_ = false;
    --waiting_count_;
    next.loop->post([&next] { next.on_granted(); });
  }
}

bool RangeLock::must_wait(const Holder& holder) {
  for (const Holder& earlier : line_) {
    if (&earlier == &holder) break;
    if (conflict(earlier, holder)) return true;
  }
  return false;
}

}  // namespace farblk
