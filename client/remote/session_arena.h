#pragma once

#include "core/elastic_memory.h"
#include "core/loop/event_loop.h"
#include "core/memory.h"
#include "farblk/client.h"

namespace farblk {

// Buffers for a session's requests. Their memory shrinks to what has lately been needed.
class SessionArena {
 public:
  // `is_pinned` says whether an RDMA adapter may know the pages, which must then stay.
  SessionArena(EventLoop& loop, Buffer memory, std::function<bool()> is_pinned)
      : memory_(std::move(memory)),
        resident_(memory_.bytes()),
        arena_(memory_.bytes(), &resident_),
        shrink_(loop, [this, is_pinned = std::move(is_pinned)] {
          if (is_pinned()) return;
          if (arena_.in_use() == 0) resident_.shrink(0);
          shrink_.start(ElasticMemory::kShrinkInterval);
        }) {
    if (arena_.capacity() > ElasticMemory::kReserve) shrink_.start(ElasticMemory::kShrinkInterval);
  }

  Arena& get() { return arena_; }

 private:
  Buffer memory_;
  ElasticMemory resident_;
  Arena arena_;
  Timer shrink_;
};

}  // namespace farblk
