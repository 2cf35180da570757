#include "block/connection_buffers.h"

#include <algorithm>

namespace farblk {

ConnectionBuffers::ConnectionBuffers(Arena* shared, MemoryPool& pool, std::size_t budget,
                                     std::function<void()> available)
    : arena_(shared), pool_(pool), budget_(budget), available_(std::move(available)) {
  if (shared == nullptr) arena_ = &own_arena_.emplace(own_pages_.emplace(kMaxTransfer).bytes());
}

Bytes ConnectionBuffers::take(std::size_t size) {
  if (held_ > 0 && held_ + size > budget_) return {};
  if (own_pages_ && held_ + size > kAllowance && pool_.is_exhausted()) return {};
  const Bytes buffer = arena_->allocate(size, *this);
  set_held(held_ + buffer.size());
  return buffer;
}

void ConnectionBuffers::give_back(Bytes buffer) {
  set_held(held_ - buffer.size());
  arena_->release(buffer);
}

void ConnectionBuffers::set_held(std::size_t bytes) {
  const std::size_t before = std::max(held_, kAllowance);
  const std::size_t after = std::max(bytes, kAllowance);
  // A decrease wraps around, as it should.
  if (own_pages_ && after != before)
    pool_.used.fetch_add(after - before, std::memory_order_relaxed);
  held_ = bytes;
}

bool ConnectionBuffers::are_needed_by_others() const {
  return own_pages_ ? held_ > kAllowance && pool_.is_exhausted() : arena_->has_waiters();
}

void ConnectionBuffers::trim() {
  if (own_pages_ && held_ == 0) discard_pages(own_pages_->bytes());
}

}  // namespace farblk
