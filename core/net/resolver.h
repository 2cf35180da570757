#pragma once

#include <memory>

#include "core/loop/uring_loop.h"
#include "core/net/socket.h"

namespace farblk {

// Looks up one name without blocking the loop. Destroying it, also from `done`, abandons it.
class Resolver {
 public:
  // Gets the addresses, or none and the reason.
  using Done = std::function<void(std::vector<SocketAddress>, const Error*)>;
  Resolver(UringLoop& loop, const std::string& host, std::uint16_t port, Done done);

 private:
  struct Lookup;
  void finish();

  std::shared_ptr<Lookup> lookup_;  // Shared with a thread that may outlive the loop.
  Done done_;
  FdWatcher watcher_;
};

}  // namespace farblk
