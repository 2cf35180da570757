#pragma once

#include <atomic>
#include <memory>

#include "block/completer.h"

namespace farblk {

// While its switch is on, no request gives space back: a trim does nothing, and zeroing keeps the
// range allocated.
class TrimGuard final : public Disk {
 public:
  TrimGuard(EventLoop& loop, std::shared_ptr<Disk> disk,
            std::shared_ptr<const std::atomic<bool>> is_on)
      : is_on_(std::move(is_on)), completer_(loop), disk_(std::move(disk)) {}

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }
  void submit(Io& io) override {
    if (io.kind == IoKind::trim && *is_on_) return completer_.finish_later(io, 0);
    if (io.kind == IoKind::zero && *is_on_) io.no_hole = true;
    disk_->submit(io);
  }

 private:
  std::shared_ptr<const std::atomic<bool>> is_on_;
  Completer completer_;
  std::shared_ptr<Disk> disk_;
};

}  // namespace farblk
