// The writes of one view that have found no room. Nothing announces room, so one of them tries
// again now and then, and the others follow once it has succeeded.
#pragma once

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

inline constexpr std::chrono::milliseconds kRoomRecheck{200};

class RoomLine {
 public:
  struct Policy {
    // How long a write may wait. Empty if the view's user does the waiting, and so gets kNoRoom.
    std::function<std::optional<Duration>()> patience;
    std::function<void(IoKind)> gave_up;  // A write is about to fail with ENOSPC.
  };

  // `retry` gets a write that has left the line.
  RoomLine(EventLoop& loop, std::function<void(Io&)> retry)
      : loop_(loop), retry_(std::move(retry)), next_try_(loop, [this] { try_again(); }) {}

  void set_policy(Policy policy) { policy_ = std::move(policy); }

  // For a write that has ended with kNoRoom, and whose `admitted` is set. Returns 0 if it has
  // joined the line, or else the error that it ends with.
  int offer(Io& write);
  void on_ended(const Io& write);  // For every write that has been in line.
  // Gives `take` the writes that are meant, out of the line.
  void remove(const IoTest& is_meant, const std::function<void(Io&)>& take);
  bool empty() const { return line_.empty(); }

 private:
  std::optional<Duration> patience() const;
  void try_again();

  EventLoop& loop_;
  std::function<void(Io&)> retry_;
  Policy policy_;
  List<Io> line_;
  Timer next_try_;
};

}  // namespace farblk
