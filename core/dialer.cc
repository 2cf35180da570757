#include "core/dialer.h"

#include <poll.h>

namespace farblk {

Dialer::Dialer(UringLoop& loop, Uri uri, Done done)
    : uri_(std::move(uri)),
      done_(std::move(done)),
      watcher_(loop, [this](int) { on_writable(); }),
      resolver_(loop, uri_.host, uri_.port, [this](auto addresses, const Error* error) {
        addresses_ = std::move(addresses);
        if (error != nullptr) {
          finish(error);
        } else {
          try_next();
        }
      }) {}

void Dialer::try_next() {
  while (tried_ < addresses_.size()) {
    last_error_ = start_connecting(addresses_[tried_++]);
    if (last_error_ == 0) return;
  }
  socket_.reset();
  const Error error(last_error_, "cannot connect to " + uri_.to_string(), {},
                    "check that the server runs and listens there");
  finish(&error);
}

int Dialer::start_connecting(const SocketAddress& address) {
  socket_.reset(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket_) return errno;
  if (const std::string source = uri_.value("src"); !source.empty()) {
    if (!is_numeric_host(source)) return EADDRNOTAVAIL;
    const SocketAddress local = resolve(source, 0).front();
    if (bind(socket_.get(), local.get(), local.size()) != 0) return errno;
  }
  if (connect(socket_.get(), address.get(), address.size()) != 0 && errno != EINPROGRESS) {
    return errno;
  }
  watcher_.watch(socket_.get(), POLLOUT);
  return 0;
}

void Dialer::on_writable() {
  socklen_t size = sizeof last_error_;
  getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &last_error_, &size);
  const SocketAddress local = SocketAddress::local_of(socket_.get());
  const SocketAddress peer = SocketAddress::peer_of(socket_.get());
  // Retrying a free local port long enough connects a socket to itself, and keeps the server out.
  if (last_error_ == 0 && local.port() == peer.port() && local.host() == peer.host()) {
    last_error_ = ECONNREFUSED;
  }
  if (last_error_ != 0) {
    try_next();
    return;
  }
  disable_nagle(socket_.get());
  finish(nullptr);
}

void Dialer::finish(const Error* error) {
  const Done done = std::move(done_);
  done(std::move(socket_), error);
}

}  // namespace farblk
