#include "nbd/buffers.h"

namespace farblk::nbd {

Buffers::Buffers(Arena* shared, std::function<void()> available)
    : arena_(shared), available_(std::move(available)) {
  if (shared == nullptr) arena_ = &own_arena_.emplace(own_pages_.emplace(kMaxTransfer).bytes());
}

Bytes Buffers::take(std::size_t size) {
  if (held_ > 0 && held_ + size > kBudget) return {};
  const Bytes buffer = arena_->allocate(size, *this);
  held_ += buffer.size();
  return buffer;
}

void Buffers::give_back(Bytes buffer) {
  held_ -= buffer.size();
  arena_->release(buffer);
}

void Buffers::trim() {
  if (own_pages_ && held_ == 0) discard_pages(own_pages_->bytes());
}

}  // namespace farblk::nbd
