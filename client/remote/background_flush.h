// The flushes that a mapping sends of its own accord, so that its writes do not stay at the mercy
// of the server's power supply for longer than they must.
#pragma once

#include "block/replay_store.h"
#include "client/remote/remote_io.h"

namespace farblk {

class BackgroundFlush : Io {
 public:
  // It flushes after `idle_time` without writes; never if that is zero.
  BackgroundFlush(EventLoop& loop, RemoteIo& io, QueueAccount& account, ReplayStore& store,
                  Duration idle_time, std::function<void()> ended);

  void set_enabled(bool enabled);
  void flush_now();  // Unless it is disabled, or one is under way.
  bool is_idle() const { return !is_flushing_; }

 private:
  void look();
  void on_done();

  EventLoop& loop_;
  RemoteIo& io_;
  QueueAccount& account_;
  ReplayStore& store_;
  Duration idle_time_;
  std::function<void()> ended_;
  bool is_enabled_ = false, is_flushing_ = false;
  std::uint64_t writes_seen_ = 0;
  TimePoint last_write_, next_try_;
  ReplayStore::FlushMark mark_;
  Timer look_;
};

}  // namespace farblk
