#pragma once

#include <list>

#include "core/loop/system_loop.h"
#include "core/net/resolver.h"

namespace farblk {

// Makes one TCP connection. If an address of the host is slow to answer, the next one is tried
// beside it, and the first to connect wins (RFC 8305). The query key "src" chooses the local
// address. It has no timeout: destroy it, also from `done`, to give up.
class Dialer {
 public:
  // Gets the socket, or none and the reason.
  using Done = std::function<void(Fd, const Error*)>;
  // `first_address` counts round and round the host's addresses.
  Dialer(SystemLoop& loop, Uri uri, Done done, std::size_t first_address = 0);

  std::size_t address_count() const { return addresses_.size(); }

 private:
  struct Attempt {
    Attempt(Dialer& dialer, Fd connecting);
    Fd socket;
    FdWatcher watcher;
  };

  void try_next();
  int start_connecting(const SocketAddress& address);
  void on_writable(Attempt& attempt);
  void finish(Fd socket, const Error* error);

  SystemLoop& loop_;
  Uri uri_;
  Done done_;
  std::vector<SocketAddress> addresses_;
  std::size_t first_address_, tried_ = 0;
  int last_error_ = 0;
  std::list<Attempt> attempts_;  // One that has ended has no socket.
  Timer head_start_;
  Resolver resolver_;
};

}  // namespace farblk
