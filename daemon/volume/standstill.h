// Brings volumes to rest, for a snapshot or a freeze: no write runs or starts, and every answered
// one is on stable storage.
#pragma once

#include <list>

#include "daemon/volume/volume.h"

namespace farblk {

// Belongs to the loop that owns the claims.
class Standstills {
 public:
  // After a power cut, a disk lacks answered writes until its writer has sent them again.
  enum class LostWrites : std::uint8_t { await, ignore };
  // Writes go on as soon as it is destroyed, whether the standstill was reached or not.
  using Handle = std::shared_ptr<void>;
  // Gets the time since which writes are held, or the reason for failure.
  using Reached = std::function<void(TimePoint since, const Error*)>;

  explicit Standstills(EventLoop& loop);
  ~Standstills();

  // `reached` is called from the loop, unless the handle has gone by then.
  Handle begin(const std::vector<std::shared_ptr<Volume>>& volumes, Reached reached,
               LostWrites lost_writes = LostWrites::await);

 private:
  class Standstill;

  EventLoop& loop_;
  std::list<Standstill> all_;  // Also ended ones, while a flush of theirs is out.
  Task sweep_;
};

}  // namespace farblk
