// Brings volumes to rest, for a snapshot or a freeze: no write runs or starts, and every answered
// one is on stable storage.
#pragma once

#include <list>

#include "daemon/volume/volume.h"

namespace farblk {

// Belongs to the loop that owns the claims.
class Standstills {
 public:
  struct Subject {
    std::shared_ptr<Volume> volume;
    Gate* gate = nullptr;
    // Its flush must fail if any sync has, since the file may then lack answered writes.
    std::unique_ptr<Disk> view;
    // After a power cut, the disk lacks answered writes until its writer has sent them again.
    bool awaits_lost_writes = true;
  };
  // Writes go on as soon as it is destroyed, whether the standstill was reached or not.
  using Handle = std::shared_ptr<void>;
  // Gets the time since which writes are held, or the reason for failure.
  using Reached = std::function<void(TimePoint since, const Error*)>;

  explicit Standstills(EventLoop& loop);
  ~Standstills();

  Subject subject_for(std::shared_ptr<Volume> volume);
  // `reached` is called from the loop, unless the handle has gone by then.
  Handle begin(std::vector<Subject> subjects, Reached reached);

 private:
  class Standstill;

  EventLoop& loop_;
  std::list<std::shared_ptr<Standstill>> all_;  // Also ended ones, while a flush of theirs is out.
  Task sweep_;
};

}  // namespace farblk
