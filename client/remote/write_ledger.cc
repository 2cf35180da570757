#include "client/remote/write_ledger.h"

namespace farblk {

WriteLedger::WriteLedger(Setup setup)
    : answered_(setup.queues),
      copies_(setup.replay_memory, setup.inherits_unflushed_writes, std::move(setup.on_half_full)),
      owed_flush_error_(setup.inherited_flush_error),
      on_owed_error_change_(std::move(setup.on_owed_error_change)) {
  if (setup.inherits_unflushed_writes) count_write(0, 1);  // Of unknown size.
}

std::uint64_t WriteLedger::answered_bytes() const {
  std::uint64_t sum = 0;
  for (const Counter& counter : answered_) sum += counter.value;
  return sum;
}

std::uint64_t WriteLedger::unflushed_bytes() const {
  const std::uint64_t flushed = flushed_.value;  // First, so that it is never the greater.
  return answered_bytes() - flushed;
}

void WriteLedger::after_flush(FlushMark mark) {
  copies_.after_flush(mark.copies);
  std::uint64_t before = flushed_.value;
  while (before < mark.bytes && !flushed_.value.compare_exchange_weak(before, mark.bytes)) {
  }
}

void WriteLedger::forget() {
  after_flush(before_flush());
  result_of_users_flush(0);
}

void WriteLedger::note_own_flush(int error) {
  int expected = error != 0 ? 0 : kTold;
  if (owed_flush_error_.compare_exchange_strong(expected, error) && error != 0)
    on_owed_error_change_();
}

int WriteLedger::result_of_users_flush(int error) {
  const int owed = std::max(owed_flush_error_.exchange(error != 0 ? kTold : 0), 0);
  if (owed != 0) on_owed_error_change_();
  return error != 0 ? error : owed;
}

}  // namespace farblk
