#pragma once

#include <sys/types.h>

#include "core/net/acceptor.h"
#include "core/net/uri.h"

namespace farblk::nbd {

// Accepts NBD clients. It removes a socket file that it made, unless a successor has replaced it.
class Listener {
 public:
  // Listens on `uri`, or with a valid `socket` adopts that.
  Listener(UringLoop& loop, const Uri& uri, Fd socket, std::function<void(Fd)> accepted);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  const Uri& uri() const { return uri_; }

 private:
  bool owns_file_;
  Uri uri_;
  Acceptor acceptor_;
  ino_t file_inode_ = 0;
};

}  // namespace farblk::nbd
