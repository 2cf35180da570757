#include "core/net/blocking_socket.h"

#include <fcntl.h>

#include "farblk/error.h"

namespace farblk {

BlockingSocket::BlockingSocket(const Uri& server, std::string action) : action_(std::move(action)) {
  const auto addresses = server.is_unix()
                             ? std::vector{SocketAddress::of_unix_path(server.value("socket"))}
                             : resolve(server.host, server.port);
  constexpr timeval kPatience{.tv_sec = 10};
  int code = 0;
  for (const SocketAddress& address : addresses) {
    socket_.reset(::socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
    setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof kPatience);
    setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &kPatience, sizeof kPatience);
    if (connect(socket_.get(), address.get(), address.size()) == 0) {
      disable_nagle(socket_.get());
      return;
    }
    code = errno == EINPROGRESS ? ETIMEDOUT : errno;
  }
  throw Error(code, action_, {}, "check the address, and that the server runs");
}

void BlockingSocket::send(ConstBytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) throw Error(errno, action_);
    if (count > 0) bytes = bytes.subspan(count);
  }
}

void BlockingSocket::receive_into(Bytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (count == 0) throw Error(ECONNRESET, action_, "the server closed the connection");
    if (count < 0 && errno != EINTR) throw Error(errno == EAGAIN ? ETIMEDOUT : errno, action_);
    if (count > 0) bytes = bytes.subspan(count);
  }
}

Fd BlockingSocket::release() {
  fcntl(socket_.get(), F_SETFL, O_NONBLOCK);
  return std::move(socket_);
}

}  // namespace farblk
