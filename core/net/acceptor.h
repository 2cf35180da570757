#pragma once

#include "core/loop/system_loop.h"

namespace farblk {

// Accepts connections from a listening socket. Do not destroy it from `accepted`.
class Acceptor {
 public:
  Acceptor(SystemLoop& loop, Fd listener, std::function<void(Fd)> accepted);

  int socket() const { return listener_.get(); }

 private:
  void accept_some();
  void watch();

  Fd listener_;
  std::function<void(Fd)> accepted_;
  FdWatcher watcher_;
  Timer pause_;
};

}  // namespace farblk
