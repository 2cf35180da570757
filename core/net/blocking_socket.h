#pragma once

#include "core/net/layout.h"
#include "core/net/socket.h"

namespace farblk {

// For the first words of a client that has nothing else to do meanwhile. Each call waits for up to
// 10 s, and throws an Error that begins with `action`.
class BlockingSocket {
 public:
  BlockingSocket(const Uri& server, std::string action);

  void send(ConstBytes bytes) const;
  void receive_into(Bytes bytes) const;
  template <class Layout>
  Layout receive() const {
    Layout layout{};
    receive_into(std::as_writable_bytes(std::span(&layout, 1)));
    return layout;
  }

  const std::string& action() const { return action_; }
  Fd release();  // For a loop, so it blocks no more.

 private:
  std::string action_;
  Fd socket_;
};

}  // namespace farblk
