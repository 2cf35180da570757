#pragma once

#include <cstring>
#include <vector>

#include "core/fd.h"
#include "vhost/wire.h"

namespace farblk::vhost {

struct Message {
  Header header;
  std::vector<std::byte> payload;
  std::vector<Fd> files;

  Request request() const { return static_cast<Request>(header.request); }

  // These throw if the message lacks what is asked for.
  template <class Layout>
  Layout read(std::size_t offset = 0) const {
    if (payload.size() < offset + sizeof(Layout))
      violation("message {} is too short", header.request);
    Layout layout{};
    std::memcpy(&layout, &payload[offset], sizeof layout);
    return layout;
  }
  Fd take_file();
};

// Messages on a Unix socket, with the descriptors that they carry. It never waits.
class Channel {
 public:
  enum class Input : std::uint8_t { message, incomplete, closed };

  explicit Channel(Fd socket) : socket_(std::move(socket)) {}

  int socket() const { return socket_.get(); }
  bool has_hung_up() const;
  // Reads no further than the end of one message, or descriptors would get to the wrong one.
  // Throws.
  Input receive(Message& message);
  // `file` may be -1. Throws if the other end has left so much unread that this does not fit.
  void send(std::uint32_t request, std::uint32_t flags, ConstBytes payload, int file = -1) const;

 private:
  Input fill(Bytes part, std::size_t start);

  Fd socket_;
  Message partial_;
  std::size_t received_ = 0;  // Of its header and payload.
};

}  // namespace farblk::vhost
