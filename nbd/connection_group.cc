#include "nbd/connection_group.h"

#include <poll.h>

#include "core/log.h"

namespace farblk::nbd {

void ConnectionGroup::post(std::function<void(ConnectionGroup&)> work) {
  loop_.post([self = shared_from_this(), work = std::move(work)] { work(*self); });
}

void ConnectionGroup::add(ClientId id, Transmission::Setup setup,
                          const decltype(Offer::open)& open_disk) {
  const std::string label = setup.label;
  setup.ended = [self = shared_from_this(), id] {
    self->post([id](ConnectionGroup& group) { group.remove(id); });
  };
  try {
    setup.disk = open_disk(loop_);
    setup.disk->on_withdrawn = [this, id] { tell(id, &Transmission::drop); };
    connections_.emplace(id, std::make_unique<Transmission>(loop_, std::move(setup)));
  } catch (const std::exception& error) {
    log::error("cannot serve {}: {}", label, error.what());
    ended_(id);
  }
}

void ConnectionGroup::remove(ClientId id) {
  connections_.erase(id);
  ended_(id);
}

void ConnectionGroup::tell(ClientId id, void (Transmission::*action)()) {
  if (const auto found = connections_.find(id); found != connections_.end()) {
    std::invoke(action, *found->second);
  }
}

void ConnectionGroup::check_for_hang_ups(const Gate* gate) {
  std::vector<Transmission*> candidates;
  std::vector<pollfd> sockets;
  for (const auto& [id, connection] : connections_) {
    if (connection->gate() != gate || connection->socket() < 0) continue;
    candidates.push_back(connection.get());
    sockets.push_back({.fd = connection->socket(), .events = POLLRDHUP});
  }
  while (poll(sockets.data(), sockets.size(), 0) < 0 && errno == EINTR) {
  }
  for (std::size_t i = 0; i < sockets.size(); ++i) {
    if (sockets[i].revents != 0) candidates[i]->on_hang_up();
  }
}

}  // namespace farblk::nbd
