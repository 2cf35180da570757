#pragma once

#include "core/resolver.h"

namespace farblk {

// Makes one TCP connection, trying each address of the host. The query key "src" chooses the
// local address. It has no timeout: destroy it, also from `done`, to give up.
class Dialer {
 public:
  // Gets the socket, or none and the reason.
  using Done = std::function<void(Fd, const Error*)>;
  Dialer(UringLoop& loop, Uri uri, Done done);

 private:
  void try_next();
  int start_connecting(const SocketAddress& address);
  void on_writable();
  void finish(const Error* error);

  Uri uri_;
  Done done_;
  std::vector<SocketAddress> addresses_;
  std::size_t tried_ = 0;
  int last_error_ = 0;
  Fd socket_;
  FdWatcher watcher_;
  Resolver resolver_;
};

}  // namespace farblk
