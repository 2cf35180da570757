#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "block/disk.h"

namespace farblk::nbd {

// Bounds what a server's connections hold together, on all its threads.
struct MemoryPool {
  explicit MemoryPool(std::size_t bytes) : limit(bytes) {}
  bool is_exhausted() const { return used.load(std::memory_order_relaxed) >= limit; }

  const std::size_t limit;
  std::atomic<std::size_t> used = 0;
};

// The buffers of one connection: from the disk's arena if it has one, else from pages of its own.
class Buffers final : private Arena::Waiter {
 public:
  // What a connection may hold, unless it is a single larger request.
  static constexpr std::size_t kBudget = 16 << 20;
  // What it may hold without drawing on the pool, so that small requests never wait for that.
  static constexpr std::size_t kAllowance = 512 << 10;

  // `available` schedules another attempt, after others had used up a shared arena.
  Buffers(Arena* shared, MemoryPool& pool, std::function<void()> available);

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
  std::function<void()> available_;
  std::size_t held_ = 0;
};

}  // namespace farblk::nbd
