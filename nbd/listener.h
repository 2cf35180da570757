#pragma once

#include <sys/types.h>

#include "core/net/acceptor.h"
#include "core/net/uri.h"

namespace farblk::nbd {

// Accepts NBD clients. It removes a socket file that it made, unless a successor has replaced it.
class Listener {
 public:
  // Listens on `uri`, or with a valid `socket` adopts that.
  Listener(SystemLoop& loop, const Uri& uri, Fd socket, std::function<void(Fd)> accepted);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  const Uri& uri() const { return uri_; }
  // The socket file stays until the listener is destroyed: its filesystem may hang, and must not
  // hold up the flushes that follow.
  void stop() { acceptor_.reset(); }

 private:
  bool owns_file_;
  Uri uri_;
  std::optional<Acceptor> acceptor_;
  ino_t file_inode_ = 0;
};

}  // namespace farblk::nbd
