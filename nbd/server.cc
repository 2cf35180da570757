#include "nbd/server.h"

#include <algorithm>
#include <list>
#include <set>

#include "core/log.h"
#include "core/loop/join.h"
#include "core/net/tls.h"
#include "nbd/connection_group.h"
#include "nbd/handshake.h"
#include "nbd/listener.h"

namespace farblk::nbd {

class Server::Impl final : private Catalog {
 public:
  Impl(SystemLoop& loop, Catalog& catalog, ServerOptions options);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { drop_clients(); }

  void add_group(EventLoop& loop);
  Uri listen(const Uri& uri, Fd socket);
  void negotiate(Fd socket, bool requires_tls);
  void serve(Handshake::Outcome opened, std::function<void()> ended);
  void reload_tls(const TlsOptions& tls);
  void shutdown(std::function<void()> done);
  void drop_clients();
  std::size_t client_count() const { return clients_.size(); }
  std::vector<ClientInfo> clients() const;

 private:
  struct Client {
    Peer peer;
    std::shared_ptr<const TlsProof> proof;  // Null without TLS.
    Offer offer;
    std::size_t group = 0;
    std::function<void()> ended;
    bool is_revoked = false;
  };

  // The catalog as handshakes see it: closed to those who would pass a limit.
  std::vector<std::string> list(const Peer& peer) override { return catalog_.list(peer); }
  void find(const std::string& name, const Peer& peer, Found found) override;

  std::string limit_reached(const Peer& peer) const;
  bool is_trusted(const Client& client) const;
  std::size_t least_busy_group() const;
  void admit_writes(ClientId id, const Client& client);
  void tell(ClientId id, void (Transmission::*action)());
  void on_client_ended(ClientId id);
  void abandon_handshakes();
  void finish_shutdown();

  SystemLoop& loop_;
  Catalog& catalog_;
  ServerOptions options_;
  Lifeline lifeline_;
  std::shared_ptr<MemoryPool> pool_ = std::make_shared<MemoryPool>(options_.max_buffered_bytes);
  std::vector<std::shared_ptr<ConnectionGroup>> groups_;
  std::shared_ptr<const TlsCredentials> credentials_;  // Null until a listener needs them.
  std::list<Listener> listeners_;
  ClientId next_id_ = 0;
  std::map<ClientId, std::unique_ptr<Handshake>> handshakes_;  // Oldest first.
  std::map<ClientId, Client> clients_;
  bool shutting_down_ = false;
  std::vector<std::function<void()>> shutdown_waiters_;
};

Server::Impl::Impl(SystemLoop& loop, Catalog& catalog, ServerOptions options)
    : loop_(loop), catalog_(catalog), options_(std::move(options)) {
  for (EventLoop* worker : options_.workers) add_group(*worker);
  if (groups_.empty()) add_group(loop_);
}

void Server::Impl::add_group(EventLoop& loop) {
  groups_.push_back(std::make_shared<ConnectionGroup>(
      SystemLoop::of(loop),
      lifeline_.guard_on(loop_, [this](ClientId id) { on_client_ended(id); })));
}

Uri Server::Impl::listen(const Uri& uri, Fd socket) {
  const bool requires_tls = uri.scheme.starts_with("nbds");
  if (requires_tls && !credentials_) credentials_ = load_server_credentials(options_.tls);
  const auto accepted = [this, requires_tls](Fd client) {
    negotiate(std::move(client), requires_tls);
  };
  return listeners_.emplace_back(loop_, uri, std::move(socket), accepted).uri();
}

void Server::Impl::negotiate(Fd socket, bool requires_tls) {
  if (shutting_down_) return;
  // Refusing the newcomer instead would let silent connections lock everyone out.
  if (!handshakes_.empty() && handshakes_.size() >= options_.max_handshakes) {
    handshakes_.begin()->second->abandon("too many clients are negotiating, and it was the oldest");
  }
  const ClientId id = next_id_++;
  const auto done = [this, id](std::optional<Handshake::Outcome> opened) {
    loop_.dispose(std::move(handshakes_.extract(id).mapped()));
    // Others may have taken the last place while the answer was being sent.
    if (opened && limit_reached(opened->peer).empty()) serve(std::move(*opened), {});
  };
  try {
    handshakes_.emplace(id, std::make_unique<Handshake>(
                                loop_, std::move(socket), requires_tls ? credentials_ : nullptr,
                                static_cast<Catalog&>(*this), options_.handshake_time, done));
  } catch (const Error& error) {
    log::error("cannot take an NBD client: {}", error.what());
  }
}

// Empty if there is room for one more of the peer's connections.
std::string Server::Impl::limit_reached(const Peer& peer) const {
  if (clients_.size() >= options_.max_connections) {
    return fmt::format("the server has its limit of {} connections", options_.max_connections);
  }
  const std::size_t from_there = std::ranges::count_if(
      clients_, [&](const auto& entry) { return entry.second.peer.address == peer.address; });
  if (from_there < options_.max_connections_per_address) return "";
  return fmt::format("{} has its limit of {} connections", peer.address,
                     options_.max_connections_per_address);
}

void Server::Impl::find(const std::string& name, const Peer& peer, Found found) {
  if (const std::string why = limit_reached(peer); !why.empty()) {
    log::warning("refused the NBD client at {}: {}", peer.address, why);
    throw Error(EUSERS, "cannot open an export", why);
  }
  catalog_.find(name, peer, std::move(found));
}

void Server::Impl::serve(Handshake::Outcome opened, std::function<void()> ended) {
  const Offer& offer = opened.offer;
  const auto& tls = opened.connection.tls;
  const ClientId id = next_id_++;
  Client client{opened.peer, tls ? tls->proof() : nullptr, offer, least_busy_group(),
                std::move(ended)};
  const auto setup = std::make_shared<Transmission::Setup>(Transmission::Setup{
      .label = fmt::format("the NBD client at {} of export '{}'", opened.peer.address, offer.name),
      .connection = std::move(opened.connection),
      .features = opened.features,
      .read_only = offer.geometry.read_only,
      .gate = offer.gate,
      .pool = pool_});
  log::debug("serving {}", setup->label);
  // The keys may have changed during the handshake.
  groups_[client.group]->post(
      [id, setup, open = offer.open, allowed = is_trusted(client)](ConnectionGroup& group) {
        group.add(id, std::move(*setup), open);
        if (!allowed) group.tell(id, &Transmission::drop);
      });
  admit_writes(id, clients_.emplace(id, std::move(client)).first->second);
  if (shutting_down_) tell(id, &Transmission::shut_down);
}

std::size_t Server::Impl::least_busy_group() const {
  std::vector<std::size_t> load(groups_.size());
  for (const auto& [id, client] : clients_) ++load[client.group];
  return std::ranges::min_element(load) - load.begin();
}

// A client that reconnects has closed its old connection first, but that one's loop may not have
// noticed yet. So each loop with a connection to this storage looks before the new one may write.
void Server::Impl::admit_writes(ClientId id, const Client& client) {
  if (client.offer.geometry.read_only) return;
  std::set<std::size_t> involved;
  for (const auto& [other_id, other] : clients_) {
    if (other.offer.gate == client.offer.gate) involved.insert(other.group);
  }
  Join all_checked([id, own = groups_[client.group]] {
    own->post([id](ConnectionGroup& group) { group.tell(id, &Transmission::admit_writes); });
  });
  for (const std::size_t index : involved) {
    groups_[index]->post(
        [gate = client.offer.gate, done = all_checked.add_part()](ConnectionGroup& group) {
          group.check_for_hang_ups(gate);
          done();
        });
  }
}

void Server::Impl::tell(ClientId id, void (Transmission::*action)()) {
  groups_[clients_.at(id).group]->post(
      [id, action](ConnectionGroup& group) { group.tell(id, action); });
}

void Server::Impl::on_client_ended(ClientId id) {
  const auto ended = std::move(clients_.extract(id).mapped().ended);
  finish_shutdown();
  if (ended) ended();
}

std::vector<ClientInfo> Server::Impl::clients() const {
  std::vector<ClientInfo> infos;
  infos.reserve(clients_.size());
  for (const auto& [id, client] : clients_) infos.push_back({client.peer, client.offer.name});
  return infos;
}

bool Server::Impl::is_trusted(const Client& client) const {
  return !client.proof || credentials_->trusts(*client.proof);
}

void Server::Impl::reload_tls(const TlsOptions& tls) {
  if (credentials_) credentials_ = load_server_credentials(tls);
  options_.tls = tls;
  for (auto& [id, client] : clients_) {
    if (client.is_revoked || is_trusted(client)) continue;
    client.is_revoked = true;
    log::info("dropping the NBD client at {}: export '{}' is no longer offered to it",
              client.peer.address, client.offer.name);
    tell(id, &Transmission::drop);
  }
}

void Server::Impl::abandon_handshakes() {
  while (!handshakes_.empty()) handshakes_.begin()->second->abandon({});
}

void Server::Impl::drop_clients() {
  abandon_handshakes();
  for (const auto& [id, client] : clients_) {
    // At once if possible: the caller may be about to fail the disk's requests.
    if (options_.workers.empty() && client.group == 0)
      groups_.front()->tell(id, &Transmission::drop);
    tell(id, &Transmission::drop);
  }
}

void Server::Impl::shutdown(std::function<void()> done) {
  shutdown_waiters_.push_back(std::move(done));
  if (!std::exchange(shutting_down_, true)) {
    for (Listener& listener : listeners_) listener.stop();
    abandon_handshakes();
    for (const auto& [id, client] : clients_) tell(id, &Transmission::shut_down);
  }
  finish_shutdown();
}

void Server::Impl::finish_shutdown() {
  if (!clients_.empty()) return;
  for (auto& done : std::exchange(shutdown_waiters_, {}))
    loop_.post(lifeline_.guard(std::move(done)));
}

Server::Server(EventLoop& loop, Catalog& catalog, ServerOptions options)
    : impl_(std::make_unique<Impl>(SystemLoop::of(loop), catalog, std::move(options))) {}
Server::~Server() = default;

void Server::add_worker(EventLoop& loop) { impl_->add_group(loop); }
Uri Server::listen(const Uri& uri) { return impl_->listen(uri, Fd()); }
Uri Server::adopt_listener(Fd listener, const Uri& uri) {
  return impl_->listen(uri, std::move(listener));
}
void Server::adopt_connection(Fd socket) { impl_->negotiate(std::move(socket), false); }
void Server::serve(Fd socket, Offer offer, std::function<void()> ended) {
  Peer peer = peer_of(socket.get());
  impl_->serve({{.socket = std::move(socket)}, std::move(peer), std::move(offer)},
               std::move(ended));
}
std::size_t Server::client_count() const { return impl_->client_count(); }
std::vector<ClientInfo> Server::clients() const { return impl_->clients(); }
void Server::reload_tls(const TlsOptions& tls) { impl_->reload_tls(tls); }
void Server::shutdown(std::function<void()> done) { impl_->shutdown(std::move(done)); }
void Server::drop_clients() { impl_->drop_clients(); }

}  // namespace farblk::nbd
