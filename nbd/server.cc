#include "nbd/server.h"

#include <algorithm>
#include <set>

#include "core/log.h"
#include "core/loop/join.h"
#include "core/net/access_rule.h"
#include "core/net/local_peer.h"
#include "core/net/tls.h"
#include "nbd/connection_group.h"
#include "nbd/handshake.h"
#include "nbd/listeners.h"

namespace farblk::nbd {

void check_listener(const Uri& uri) {
  if (!uri.is_nbd()) {
    throw Error(EINVAL, "cannot listen on " + uri.to_string(), "it is not an NBD address",
                "use nbd://HOST[:PORT] or nbd+unix:///?socket=PATH");
  }
  uri.is_unix() ? uri.allow_only({"socket"}) : uri.allow_only({});
}

class Server::Impl final : private Catalog {
 public:
  Impl(SystemLoop& loop, Catalog& catalog, ServerOptions options);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() { drop_clients(); }

  void add_group(EventLoop& loop);
  std::shared_ptr<void> accept_from(Fd listener, bool requires_tls);
  void take_up(systemd::FdStore& store, Readmit readmit);
  void negotiate(Connection connection, bool requires_tls,
                 std::optional<Negotiation::Progress> progress = {});
  void serve(Handshake::Outcome opened, std::function<void()> ended, std::string_view news = {});
  void hand_over();
  void reload_tls(const TlsOptions& tls);
  void shutdown(std::function<void()> done);
  void drop_clients();
  std::size_t client_count() const {
    return clients_.size() + (returnees_ ? returnees_->count() : 0);
  }
  std::map<ClientId, ClientReport> clients() const;

 private:
  struct Client {
    Peer peer;
    std::shared_ptr<const TlsProof> proof;  // Null without TLS.
    SocketAddress local_address;
    Offer offer;
    Features features;
    std::size_t group = 0;
    std::function<void()> ended;
    bool is_revoked = false;
    bool logs_its_end = false;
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
  bool is_handing_over() const { return handover_ && !handover_->has_finished(); }
  void park(ClientId id, const Client& client);
  void on_parked(ClientId id, Connection connection);
  void abandon_handshakes();
  void finish_shutdown();

  SystemLoop& loop_;
  Catalog& catalog_;
  ServerOptions options_;
  Lifeline lifeline_;
  std::shared_ptr<MemoryPool> pool_ = std::make_shared<MemoryPool>(options_.max_buffered_bytes);
  std::vector<std::shared_ptr<ConnectionGroup>> groups_;
  std::shared_ptr<const TlsCredentials> credentials_;  // Null until a listener needs them.
  Listeners listeners_;
  ClientId next_id_ = 0;
  std::map<ClientId, std::unique_ptr<Handshake>> handshakes_;  // Oldest first.
  std::map<ClientId, Client> clients_;
  std::unique_ptr<Returnees> returnees_;  // From take_up() on.
  std::unique_ptr<Handover> handover_;    // From hand_over() on.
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

std::shared_ptr<void> Server::Impl::accept_from(Fd listener, bool requires_tls) {
  if (requires_tls && !credentials_) credentials_ = load_server_credentials(options_.tls);
  return listeners_.add(loop_, std::move(listener), requires_tls, [this, requires_tls](Fd client) {
    negotiate({.socket = std::move(client)}, requires_tls);
  });
}

void Server::Impl::take_up(systemd::FdStore& store, Readmit readmit) try {
  const auto readmitted = [this](Handshake::Outcome opened) {
    serve(std::move(opened), {}, "goes on with");
  };
  const auto answered = [this] {
    if (handover_) handover_->finish_if_complete();
  };
  returnees_ = std::make_unique<Returnees>(loop_, std::move(readmit), options_.outage_limit,
                                           Returnees::Events{readmitted, answered});
  for (auto& [connection, stage] : unpack(store.take(kKeptConnections))) {
    const int socket = connection.socket.get();
    if (!listeners_.takes_plain_text_at(SocketAddress::local_of(socket))) {
      log::warning("dropped the NBD client at {} at the restart: its listener is gone or needs TLS",
                   SocketAddress::peer_of(socket).host());
    } else if (auto* agreement = std::get_if<Agreement>(&stage)) {
      returnees_->add(next_id_++, std::move(connection), std::move(*agreement));
    } else {
      negotiate(std::move(connection), false, std::get<Negotiation::Progress>(stage));
    }
  }
} catch (const Error& error) {
  log::error("{}", error.what());
}

void Server::Impl::negotiate(Connection connection, bool requires_tls,
                             std::optional<Negotiation::Progress> progress) {
  if (shutting_down_) return;
  // Refusing the newcomer instead would let silent connections lock everyone out.
  if (!handshakes_.empty() && handshakes_.size() >= options_.max_handshakes) {
    handshakes_.begin()->second->abandon("too many clients are negotiating, and it was the oldest");
  }
  const ClientId id = next_id_++;
  const auto done = [this, id](std::optional<Handshake::Outcome> opened) {
    loop_.dispose(std::move(handshakes_.extract(id).mapped()));
    // Others may have taken the last place while the answer was being sent.
    if (opened && limit_reached(opened->peer).empty()) serve(std::move(*opened), {}, "has opened");
  };
  try {
    handshakes_.emplace(id, std::make_unique<Handshake>(
                                loop_, std::move(connection), std::move(progress),
                                requires_tls ? credentials_ : nullptr, static_cast<Catalog&>(*this),
                                options_.handshake_time, done));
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
  if (!returnees_ || returnees_->count() == 0) return catalog_.find(name, peer, std::move(found));
  // Their last writes may be older than this client's first.
  returnees_->after_their_turn(name,
                               [this, name, peer, found] { catalog_.find(name, peer, found); });
}

// `news` is for the log. The kernel's driver has none.
void Server::Impl::serve(Handshake::Outcome opened, std::function<void()> ended,
                         std::string_view news) {
  const Offer& offer = opened.offer;
  const auto& tls = opened.connection.tls;
  const ClientId id = next_id_++;
  Client client{.peer = opened.peer,
                .proof = tls ? tls->proof() : nullptr,
                .local_address = SocketAddress::local_of(opened.connection.socket.get()),
                .offer = offer,
                .features = opened.features,
                .group = least_busy_group(),
                .ended = std::move(ended),
                .logs_its_end = !news.empty()};
  const auto parked = lifeline_.guard_on(loop_, [this, id](const std::shared_ptr<Connection>& one) {
    on_parked(id, std::move(*one));
  });
  const auto setup = std::make_shared<Transmission::Setup>(Transmission::Setup{
      .label = fmt::format("the NBD client at {} of export '{}'", opened.peer.address, offer.name),
      .connection = std::move(opened.connection),
      .features = opened.features,
      .read_only = offer.geometry.read_only,
      .gate = offer.gate,
      .pool = pool_,
      .can_be_fenced = offer.can_be_fenced,
      .parked = [parked](Connection one) {
        parked(std::make_shared<Connection>(std::move(one)));
      }});
  if (!news.empty())
    log::info("the NBD client at {} {} export '{}'", describe_peer(opened.peer), news, offer.name);
  // The keys may have changed during the handshake.
  groups_[client.group]->post(
      [id, setup, open = offer.open, allowed = is_trusted(client)](ConnectionGroup& group) {
        group.add(id, std::move(*setup), open);
        if (!allowed) group.tell(id, &Transmission::drop);
      });
  admit_writes(id, clients_.emplace(id, std::move(client)).first->second);
  if (is_handing_over()) park(id, clients_.at(id));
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
  const Client& client = clients_.at(id);
  if (client.logs_its_end && !shutting_down_) {
    log::info("the NBD client at {} has left export '{}'", describe_peer(client.peer),
              client.offer.name);
  }
  const auto ended = std::move(clients_.extract(id).mapped().ended);
  if (handover_) {
    handover_->stop_expecting(id);
    handover_->finish_if_complete();
  }
  finish_shutdown();
  if (ended) ended();
}

std::map<ClientId, ClientReport> Server::Impl::clients() const {
  std::map<ClientId, ClientReport> reports;
  for (const auto& [id, client] : clients_) {
    reports[id] = {.peer = client.peer,
                   .export_name = client.offer.name,
                   .survives_restart = systemd::FdStore::exists() && !client.proof &&
                                       listeners_.takes_plain_text_at(client.local_address)};
  }
  if (returnees_) returnees_->report_in(reports);
  return reports;
}

void Server::Impl::hand_over() {
  handover_ = std::make_unique<Handover>(loop_, returnees_.get(), [this] { finish_shutdown(); });
  for (const auto& [id, client] : clients_) park(id, client);
  while (!handshakes_.empty()) {
    if (auto one = handshakes_.begin()->second->park()) handover_->add(std::move(*one));
  }
  handover_->finish_if_complete();
}

void Server::Impl::park(ClientId id, const Client& client) {
  if (client.proof) {
    return log::warning(
        "dropping the NBD client at {} of export '{}': TLS cannot outlast a restart",
        describe_peer(client.peer), client.offer.name);
  }
  handover_->expect(id);
  tell(id, &Transmission::park);
}

void Server::Impl::on_parked(ClientId id, Connection connection) {
  if (!is_handing_over()) return;
  const Client& client = clients_.at(id);
  if (auto keepsake = connection.socket ? client.offer.keep() : std::nullopt) {
    handover_->add(
        {std::move(connection), Agreement{client.peer, client.offer.name, client.features,
                                          client.offer.geometry.block_size, std::move(*keepsake)}});
  } else if (connection.socket) {
    log::warning("dropped the NBD client at {} of export '{}': it has lost its claim or its access",
                 client.peer.address, client.offer.name);
  }
  handover_->stop_expecting(id);
  handover_->finish_if_complete();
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
    if (returnees_ && !handover_) returnees_->take_all();
    abandon_handshakes();
    for (const auto& [id, client] : clients_) tell(id, &Transmission::shut_down);
  }
  finish_shutdown();
}

void Server::Impl::finish_shutdown() {
  if (!clients_.empty() || is_handing_over()) return;
  for (auto& done : std::exchange(shutdown_waiters_, {}))
    loop_.post(lifeline_.guard(std::move(done)));
}

Server::Server(EventLoop& loop, Catalog& catalog, ServerOptions options)
    : impl_(std::make_unique<Impl>(SystemLoop::of(loop), catalog, std::move(options))) {}
Server::~Server() = default;

void Server::add_worker(EventLoop& loop) { impl_->add_group(loop); }
std::shared_ptr<void> Server::accept_from(Fd listener, bool requires_tls) {
  return impl_->accept_from(std::move(listener), requires_tls);
}
void Server::take_up(systemd::FdStore& store, Readmit readmit) {
  impl_->take_up(store, std::move(readmit));
}
void Server::adopt_connection(Fd socket) { impl_->negotiate({.socket = std::move(socket)}, false); }
void Server::serve(Fd socket, Offer offer, std::function<void()> ended) {
  Peer peer = peer_of(socket.get());
  impl_->serve({{.socket = std::move(socket)}, std::move(peer), std::move(offer)},
               std::move(ended));
}
std::size_t Server::client_count() const { return impl_->client_count(); }
std::map<ClientId, ClientReport> Server::clients() const { return impl_->clients(); }
void Server::reload_tls(const TlsOptions& tls) { impl_->reload_tls(tls); }
void Server::hand_over() { impl_->hand_over(); }
void Server::shutdown(std::function<void()> done) { impl_->shutdown(std::move(done)); }
void Server::drop_clients() { impl_->drop_clients(); }

}  // namespace farblk::nbd
