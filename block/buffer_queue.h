#pragma once

#include <optional>

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

// Lends buffers to reads and writes in the order in which they ask: from the disk's arena if it has
// one, else from pages of its own.
class BufferQueue final : private Arena::Waiter {
 public:
  // `granted` gets each request once its `data` is set. That may be inside request().
  BufferQueue(EventLoop& loop, Arena* shared, std::function<void(Io&)> granted);
  ~BufferQueue() { arena_->leave(*this); }

  void request(Io& io);
  void release(Io& io);  // Does nothing if it has no buffer.
  Io* withdraw();        // Takes the oldest request that still waits out of the line, if any.

 private:
  void on_memory_available() override { retry_.schedule(); }
  void grant();

  std::optional<Region> own_pages_;
  std::optional<Arena> own_arena_;
  Arena* arena_;
  std::function<void(Io&)> granted_;
  List<Io> waiting_;
  Task retry_;
};

}  // namespace farblk
