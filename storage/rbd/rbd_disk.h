// One loop's view of an RBD image.
#pragma once

#include "block/completer.h"
#include "core/loop/handover.h"
#include "core/loop/offload.h"
#include "core/pool.h"
#include "storage/rbd/image_access.h"
#include "storage/storage.h"

namespace farblk::rbd {

class RbdDisk final : public Disk {
 public:
  RbdDisk(EventLoop& loop, const Storage& storage, ImageAccess& access,
          std::shared_ptr<Helpers> helpers);

  Geometry geometry() const override { return storage_.geometry(); }
  void submit(Io& io) override;

 private:
  struct Request : Transfer, ListNode {
    RbdDisk* disk = nullptr;
    Io* io = nullptr;
    std::shared_ptr<Connection> connection;
    std::int64_t result = 0;
  };

  void on_ended(Request& request);
  void find_extents(Io& io, std::shared_ptr<Connection> connection);

  const Storage& storage_;
  ImageAccess& access_;
  Pool<Request> requests_;
  Handover<Request> ended_;
  Completer completer_;
  Offloader offloader_;
};

}  // namespace farblk::rbd
