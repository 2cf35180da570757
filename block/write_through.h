#pragma once

#include <memory>

#include "block/disk.h"

namespace farblk {

// Makes every write durable before it is answered.
class WriteThrough final : public Disk {
 public:
  explicit WriteThrough(std::unique_ptr<Disk> disk) : disk_(std::move(disk)) {}

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }
  void submit(Io& io) override {
    if (modifies(io.kind)) io.fua = true;
    disk_->submit(io);
  }

 private:
  std::unique_ptr<Disk> disk_;
};

}  // namespace farblk
