// Tells a pool that is full from the other causes of ENOSPC, and remembers that it was.
#pragma once

#include <atomic>
#include <memory>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/pool.h"

namespace farblk {

// One per volume. Any thread.
class Fullness {
 public:
  void note_refusal(TimePoint now) { last_refusal_ = now; }
  // Writes that wait are tried far more often than this forgets.
  bool is_full(TimePoint now) const { return now < last_refusal_.load() + std::chrono::seconds(3); }

 private:
  std::atomic<TimePoint> last_refusal_ = TimePoint::min();
};

// A write that finds no room ends with kNoRoom. It belongs beneath the sync queue: a sync that
// finds no room has lost data, and waiting cannot mend that.
class RoomWatch final : public Disk {
 public:
  RoomWatch(EventLoop& loop, std::shared_ptr<Disk> disk, Fullness& fullness)
      : loop_(loop), fullness_(fullness), disk_(std::move(disk)) {}

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }

  void submit(Io& io) override {
    if (!modifies(io.kind)) return disk_->submit(io);
    Relay<RoomWatch>& relay = relays_.take();
    relay.stand_in_for(io, *this);
    disk_->submit(relay);
  }

 private:
  friend Relay<RoomWatch>;

  void on_done(Relay<RoomWatch>& relay) {
    // Past the end of a disk that has shrunk, there will never be room.
    const bool is_full = (relay.error == ENOSPC || relay.error == EDQUOT) &&
                         fits(relay.offset, relay.length, geometry().size);
    if (is_full) fullness_.note_refusal(loop_.now());
    relays_.give_back(relay);
    relay.original->finish(is_full ? kNoRoom : relay.error);
  }

  EventLoop& loop_;
  Fullness& fullness_;
  Pool<Relay<RoomWatch>> relays_;
  std::shared_ptr<Disk> disk_;
};

}  // namespace farblk
