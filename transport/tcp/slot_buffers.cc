#include "transport/tcp/slot_buffers.h"

#include "core/check.h"

namespace farblk {

SlotBuffers::SlotBuffers(const Limits& limits)
    : memory_(std::size_t{limits.queue_depth} * limits.max_io_size), loans_(limits.queue_depth) {
  free_.reserve(limits.queue_depth);
  for (std::size_t index = limits.queue_depth; index-- > 0;) {
    free_.push_back(memory_.bytes().data() + index * limits.max_io_size);
  }
}

Bytes SlotBuffers::take(std::size_t length) {
  FARBLK_CHECK(!free_.empty());
  const Bytes buffer(free_.back(), length);
  free_.pop_back();
  return buffer;
}

void SlotBuffers::give_back_at(std::uint64_t mark, Bytes buffer) {
  loans_[loans_made_++ % loans_.size()] = {mark, buffer.data()};
}

void SlotBuffers::on_sent(std::uint64_t sent_bytes) {
  for (; loans_ended_ != loans_made_; ++loans_ended_) {
    const Loan& oldest = loans_[loans_ended_ % loans_.size()];
    if (oldest.mark > sent_bytes) return;
    free_.push_back(oldest.buffer);
  }
}

}  // namespace farblk
