#include "block/buffer_queue.h"

namespace farblk {

BufferQueue::BufferQueue(EventLoop& loop, Arena* shared, std::function<void(Io&)> granted)
    : arena_(shared), granted_(std::move(granted)), retry_(loop, [this] { grant(); }) {
  if (shared == nullptr) arena_ = &own_arena_.emplace(own_pages_.emplace(kMaxTransfer).bytes());
}

void BufferQueue::request(Io& io) {
  const bool is_first = waiting_.empty();
  waiting_.push_back(io);
  if (is_first) grant();
}

void BufferQueue::grant() {
  while (!waiting_.empty()) {
    const Bytes buffer = arena_->allocate(waiting_.front().length, *this);
    if (buffer.empty()) return;
    Io& io = *waiting_.pop_front();
    io.data = buffer.data();
    granted_(io);
  }
}

void BufferQueue::release(Io& io) {
  if (io.data != nullptr) arena_->release({std::exchange(io.data, nullptr), io.length});
}

Io* BufferQueue::withdraw() {
  arena_->leave(*this);
  retry_.schedule();  // For those behind it.
  return waiting_.pop_front();
}

}  // namespace farblk
