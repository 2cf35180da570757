// Tells a ReplayLog of one queue's writes.
#pragma once

#include "client/remote/replay_log.h"
#include "core/pool.h"

namespace farblk {

class ReplayDisk final : public Disk {
 public:
  ReplayDisk(EventLoop& loop, std::shared_ptr<Disk> disk, ReplayLog& log)
      : loop_(loop), log_(log), disk_(std::move(disk)) {}

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }
  std::string_view holdup(TimePoint since) const override { return disk_->holdup(since); }
  void submit(Io& io) override;

 private:
  friend Relay<ReplayDisk>;
  struct Watched final : Relay<ReplayDisk> {
    struct Range final : RangeLock::Holder {
      void on_granted() override { write->filter->disk_->submit(*write); }
      Watched* write = nullptr;
    };

    Range range;
    bool holds_range = false;
    std::uint64_t era = 0;
  };

  void send_write(Watched& write);
  void on_done(Watched& request);

  EventLoop& loop_;
  ReplayLog& log_;
  Pool<Watched> requests_;
  std::shared_ptr<Disk> disk_;
};

}  // namespace farblk
