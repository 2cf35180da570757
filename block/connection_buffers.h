#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "block/disk.h"

namespace farblk {

// Bounds what a server's connections hold together, on all its threads.
struct MemoryPool {
  explicit MemoryPool(std::size_t bytes) : limit(bytes) {}
  bool is_exhausted() const { return used.load(std::memory_order_relaxed) >= limit; }

  const std::size_t limit;
  std::atomic<std::size_t> used = 0;
};

// The buffers of one connection: from the disk's arena if it has one, else from pages of its own.
class ConnectionBuffers final : private Arena::Waiter {
 public:
  // What a connection may hold without drawing on the pool, so that small requests never wait for
  // that.
  static constexpr std::size_t kAllowance = 512 << 10;

  // It holds at most `budget`, unless that is for a single larger request. `available` schedules
  // another attempt, after others had used up a shared arena.
  ConnectionBuffers(Arena* shared, MemoryPool& pool, std::size_t budget,
                    std::function<void()> available);

  // Empty if it has to wait: for `available`, for a give_back() of its own, or for the pool,
  // which tells nobody when it has room again.
  Bytes take(std::size_t size);
  void give_back(Bytes buffer);
  void stop_waiting() { arena_->leave(*this); }
  void trim();  // Returns unused pages to the system.

  std::size_t held() const { return held_; }
  bool are_needed_by_others() const;

 private:
  void on_memory_available() override { available_(); }
  void set_held(std::size_t bytes);

  std::optional<Region> own_pages_;
  std::optional<Arena> own_arena_;
  Arena* arena_;
  MemoryPool& pool_;
  std::size_t budget_;
  std::function<void()> available_;
  std::size_t held_ = 0;
};

}  // namespace farblk
