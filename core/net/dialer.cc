#include "core/net/dialer.h"

#include <poll.h>

#include <algorithm>

namespace farblk {

Dialer::Attempt::Attempt(Dialer& dialer, Fd connecting)
    : socket(std::move(connecting)),
      watcher(dialer.loop_, [this, &dialer](int) { dialer.on_writable(*this); }) {
  watcher.watch(socket.get(), POLLOUT);
}

Dialer::Dialer(SystemLoop& loop, Uri uri, Done done, std::size_t first_address)
    : loop_(loop),
      uri_(std::move(uri)),
      done_(std::move(done)),
      first_address_(first_address),
      head_start_(loop, [this] { try_next(); }),
      resolver_(loop, uri_.host, uri_.port, [this](auto addresses, const Error* error) {
        addresses_ = std::move(addresses);
        if (error != nullptr) {
          finish({}, error);
        } else {
          try_next();
        }
      }) {}

void Dialer::try_next() {
  constexpr std::chrono::milliseconds kHeadStart{250};
  while (tried_ < addresses_.size()) {
    last_error_ = start_connecting(addresses_[(first_address_ + tried_++) % addresses_.size()]);
    if (last_error_ == 0) return head_start_.start(kHeadStart);
  }
  if (std::ranges::any_of(attempts_, [](const Attempt& one) { return one.socket.get() >= 0; })) {
    return;
  }
  const Error error(last_error_, "cannot connect to " + uri_.to_string(), {},
                    "check that the server runs and listens there");
  finish({}, &error);
}

int Dialer::start_connecting(const SocketAddress& address) {
  Fd connecting(socket(address.family(), SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!connecting) return errno;
  if (const std::string source = uri_.value("src"); !source.empty()) {
    if (!is_numeric_host(source)) return EADDRNOTAVAIL;
    const SocketAddress local = resolve(source, 0).front();
    if (bind(connecting.get(), local.get(), local.size()) != 0) return errno;
  }
  if (connect(connecting.get(), address.get(), address.size()) != 0 && errno != EINPROGRESS) {
    return errno;
  }
  attempts_.emplace_back(*this, std::move(connecting));
  return 0;
}

void Dialer::on_writable(Attempt& attempt) {
  Fd socket = std::move(attempt.socket);
  socklen_t size = sizeof last_error_;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &last_error_, &size);
  const SocketAddress local = SocketAddress::local_of(socket.get());
  const SocketAddress peer = SocketAddress::peer_of(socket.get());
  // Retrying a free local port long enough connects a socket to itself, and keeps the server out.
  if (last_error_ == 0 && local.port() == peer.port() && local.host() == peer.host()) {
    last_error_ = ECONNREFUSED;
  }
  if (last_error_ != 0) return try_next();
  disable_nagle(socket.get());
  finish(std::move(socket), nullptr);
}

void Dialer::finish(Fd socket, const Error* error) {
  head_start_.cancel();
  for (Attempt& loser : attempts_) {
    loser.watcher.cancel();
    loser.socket.reset();
  }
  const Done done = std::move(done_);
  done(std::move(socket), error);
}

}  // namespace farblk
