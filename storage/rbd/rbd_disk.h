// One loop's view of an RBD image. A session cuts large requests into slots, and each request costs
// Ceph dearly. So neighbours that arrive one right after the other go to Ceph as one.
//
// Ceph answers a read of a deleted image or snapshot as it does one of a hole. So a read that may
// have met a hole is answered only once the image has been found unchanged after it.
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
  bool is_in_doubt(Request& read) const;
  void confirm_reads();
  void settle(Request& read, bool is_confirmed, const Error* error);
  void repeat(Request& read);
  void finish(Request& request, int error);
  void find_extents(Io& io);

  const Storage& storage_;
  ImageAccess& access_;
  Pool<Request> requests_;
  Request* run_ = nullptr;  // It waits for further neighbours.
  List<Request> in_doubt_, being_confirmed_;
  Task send_run_;
  Handover<Request> ended_;
  Completer completer_;
  Offloader offloader_;
};

}  // namespace farblk::rbd
