#pragma once

#include "core/loop/offload.h"
#include "core/net/socket.h"

namespace farblk {

// Looks up one name without blocking the loop. Destroying it, also from `done`, abandons it.
class Resolver {
 public:
  // Gets the addresses, or none and the reason.
  using Done = std::function<void(std::vector<SocketAddress>, const Error*)>;
  Resolver(EventLoop& loop, const std::string& host, std::uint16_t port, Done done);

 private:
  void answer_at_once();

  std::string host_;
  std::uint16_t port_;
  Done done_;
  Task answer_at_once_;
  Offloader lookup_;
};

}  // namespace farblk
