#pragma once

#include <functional>
#include <optional>

#include "core/disk.h"

namespace farblk::nbd {

// The buffers of one connection: from the disk's arena if it has one, else from pages of its own.
class Buffers final : private Arena::Waiter {
 public:
  // What a connection may hold, unless it is a single larger request.
  static constexpr std::size_t kBudget = 16 << 20;

  // `available` schedules another attempt, after others had used up a shared arena.
  Buffers(Arena* shared, std::function<void()> available);

  // Empty if it has to wait: for `available`, or for a give_back() of its own.
  Bytes take(std::size_t size);
  void give_back(Bytes buffer);
  void stop_waiting() { arena_->leave(*this); }
  void trim();  // Returns unused pages to the system.

  std::size_t held() const { return held_; }
  bool are_others_waiting() const { return !own_pages_ && arena_->has_waiters(); }

 private:
  void on_memory_available() override { available_(); }

  std::optional<Region> own_pages_;
  std::optional<Arena> own_arena_;
  Arena* arena_;
  std::function<void()> available_;
  std::size_t held_ = 0;
};

}  // namespace farblk::nbd
