// The one frame that each end of a verbs:// path sends over TCP.
#pragma once

#include "core/loop/system_loop.h"

namespace farblk::rdma {

// A frame is smaller than the send buffer of a new socket, so this never has to wait. Throws.
void send_frame(int socket, ConstBytes frame);

class FrameReader {
 public:
  // Gets the frame, or none and the reason. Do not destroy the reader from it.
  using Done = std::function<void(ConstBytes, const Error*)>;
  FrameReader(SystemLoop& loop, Done done);

  void start(int socket);
  void cancel() { watcher_.cancel(); }

 private:
  bool read_some();
  void on_readable();

  int socket_ = -1;
  Done done_;
  std::vector<std::byte> frame_;
  std::size_t received_ = 0;
  FdWatcher watcher_;
};

}  // namespace farblk::rdma
