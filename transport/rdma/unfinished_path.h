#pragma once

#include "core/loop/offload.h"
#include "core/loop/system_loop.h"
#include "transport/rdma/path.h"

namespace farblk::rdma {

// Up to Linux 6.19, a kernel server keeps a path whose handshake was cut short until it is told to
// disconnect, and refuses that path's later attempts meanwhile. A disconnect that is sent into the
// cut is given up after about a minute, and cannot be sent again. So this holds it back: destroy it
// once the server has been heard from.
class UnfinishedPath {
 public:
  UnfinishedPath(SystemLoop& loop, Path::Pointer path);

 private:
  void read_event();

  Path::Pointer path_;
  Offloader reader_;
  FdWatcher watcher_;
};

}  // namespace farblk::rdma
