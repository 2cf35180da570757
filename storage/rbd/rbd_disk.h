// One loop's view of an RBD image. A session cuts large requests into slots, and each request costs
// Ceph dearly. So neighbours that arrive one right after the other go to Ceph as one.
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
    List<Io> members;
    std::shared_ptr<Connection> connection;
    std::int64_t result = 0;
  };

  bool continues_run(const Io& io) const;
  void send_run();
  void on_ended(Request& request);
  void find_extents(Io& io, std::shared_ptr<Connection> connection);

  const Storage& storage_;
  ImageAccess& access_;
  Pool<Request> requests_;
  Request* run_ = nullptr;  // It waits for further neighbours.
  Task send_run_;
  Handover<Request> ended_;
  Completer completer_;
  Offloader offloader_;
};

}  // namespace farblk::rbd
