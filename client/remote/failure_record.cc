#include "client/remote/failure_record.h"

namespace farblk {

void FailureRecord::note_failure(IoKind kind, int error, bool is_from_disk, TimePoint now) {
  if (error == ENOTSUP) return;  // That is how a user asks whether zeroing would be fast.
  const std::lock_guard lock(mutex_);
  latest_ = {kind, error, latest_ && is_current(now) ? latest_->first : now, now};
  // The other kinds are so rare that none may ever come to show that all is well again.
  if (is_from_disk && (moves_data(kind) || kind == IoKind::flush)) failing_kinds_ |= bit_of(kind);
}

bool FailureRecord::is_current(TimePoint now) const {
  // So that a disk on which only some requests fail does not look healthy in between.
  constexpr std::chrono::seconds kFailureMemory{5};
  return failing_kinds_ != 0 || (latest_ && now - latest_->last < kFailureMemory);
}

std::optional<FailureRecord::Failure> FailureRecord::current(TimePoint now) const {
  const std::lock_guard lock(mutex_);
  return is_current(now) ? latest_ : std::nullopt;
}

void FailureRecord::forget_passing_ones() {
  const std::lock_guard lock(mutex_);
  if (failing_kinds_ == 0) latest_.reset();
}

void FailureRecord::clear() {
  failing_kinds_ = 0;
  forget_passing_ones();
}

}  // namespace farblk
