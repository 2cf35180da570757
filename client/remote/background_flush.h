// The flushes that a mapping sends of its own accord: when it is idle, and to make room in its
// replay log. Speed comes first with the latter. A load for which they would cost too much
// overflows the log instead.
#pragma once

#include "client/remote/remote_io.h"

namespace farblk {

class BackgroundFlush : Io {
 public:
  // It flushes after `idle_time` without writes; never if that is zero.
  BackgroundFlush(BlockClient& client, RemoteIo& io, WriteLedger& ledger, Duration idle_time,
                  std::function<void()> ended);

  void set_enabled(bool enabled);
  void on_log_half_full();
  void flush();
  bool is_idle() const { return !is_flushing_; }

 private:
  struct Reading {
    TimePoint time;
    std::uint64_t writes = 0;
  };

  Reading read_meter() const { return {loop_.now(), ledger_.answered_bytes()}; }
  bool log_has_gaps() const;
  void look();
  void on_done();
  Duration time_lost_until(const Reading& end) const;

  BlockClient& client_;
  EventLoop& loop_;
  RemoteIo& io_;
  const WriteLedger& ledger_;
  ReplayLog& log_;
  Duration idle_time_;
  std::function<void()> ended_;
  bool is_enabled_ = false, is_flushing_ = false;
  std::uint64_t writes_seen_ = 0;
  TimePoint enabled_at_, last_write_, shrunk_at_;
  Reading began_;
  Reading undisturbed_since_;  // The end of our last flush, or the start of the load.
  TimePoint next_under_load_, next_after_failure_;
  Timer look_, make_room_;
};

}  // namespace farblk
