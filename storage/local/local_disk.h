#pragma once

#include "block/completer.h"
#include "core/loop/uring_loop.h"
#include "core/pool.h"
#include "storage/local/local_storage.h"

namespace farblk {

// One loop's view of a file or block device.
class LocalDisk final : public Disk {
 public:
  LocalDisk(UringLoop& loop, LocalStorage& storage)
      : loop_(loop), storage_(storage), completer_(loop) {}

  Geometry geometry() const override { return storage_.geometry(); }
  void submit(Io& io) override;

 private:
  struct Transfer final : SlowLane::Job {
    explicit Transfer(LocalDisk& owner);
    void enter_ring();
    void on_ring_result(int result);
    void finish(int error) override;

    LocalDisk& disk;
    Operation operation;
  };

  enum class Route : std::uint8_t { ring, at_once, slow_lane };
  Route route_for(const Io& io) const;
  bool should_hand_off(const Io& read);
  bool is_past_the_end(const Io& io);

  UringLoop& loop_;
  LocalStorage& storage_;
  bool handed_off_last_ = false;
  TimePoint size_checked_at_;
  Completer completer_;
  Pool<Transfer> transfers_;
};

}  // namespace farblk
