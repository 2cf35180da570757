#include "nbd/listeners.h"

#include <algorithm>

namespace farblk::nbd {

std::shared_ptr<void> Listeners::add(SystemLoop& loop, Fd socket, bool requires_tls,
                                     std::function<void(Fd)> accepted) {
  const SocketAddress address = SocketAddress::local_of(socket.get());
  if (address.family() != AF_UNIX) probe_silent_peers(socket.get());
  auto acceptor = std::make_shared<Acceptor>(loop, std::move(socket), std::move(accepted));
  std::erase_if(plain_, [](const auto& one) { return one.second.expired(); });
  if (!requires_tls) plain_.emplace_back(address, acceptor);
  return acceptor;
}

bool Listeners::takes_plain_text_at(const SocketAddress& address) const {
  return std::ranges::any_of(
      plain_, [&](const auto& one) { return !one.second.expired() && one.first.covers(address); });
}

}  // namespace farblk::nbd
