#pragma once

#include <atomic>
#include <memory>

#include "block/disk.h"

namespace farblk {

// Makes every write durable before it is answered: always, or while `is_wanted` is set.
class WriteThrough final : public Disk {
 public:
  WriteThrough(std::shared_ptr<Disk> disk, bool always, const std::atomic<bool>& is_wanted)
      : always_(always), is_wanted_(is_wanted), disk_(std::move(disk)) {}

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }
  void submit(Io& io) override {
    if (modifies(io.kind) && (always_ || is_wanted_)) io.fua = true;
    disk_->submit(io);
  }

 private:
  bool always_;
  const std::atomic<bool>& is_wanted_;
  std::shared_ptr<Disk> disk_;
};

}  // namespace farblk
