#include <arpa/inet.h>
#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <map>
#include <thread>

#include "core/log.h"
#include "transport/rdma/cm_incoming.h"
#include "transport/rdma/cm_link.h"

namespace farblk::rdma {
namespace {

// A killed process keeps its port until the kernel has torn down its io_uring and its queue pairs.
constexpr int kCmBindAttempts = 200;
constexpr std::chrono::milliseconds kCmBindPause{10};

class CmListener final : public LinkListener {
 public:
  CmListener(UringLoop& loop, Uri uri, const ListenParameters& parameters);

  Uri uri() const override { return uri_; }

 private:
  class Handshake;
  // The peer's address is part of it, so that nobody else can add a connection to a path.
  using Key = std::tuple<std::string, Uuid, Uuid, std::uint16_t>;

  int try_to_listen();
  void listen_again();
  void on_ready();
  void on_connect_request(CmId id, ConstBytes private_data);
  std::optional<Refusal> admit(CmId& id, const rtrs::ConnectRequest& request);
  std::optional<Refusal> screen(const rtrs::ConnectRequest& request, const std::string& peer) const;
  void make_room_for(const Key& key);
  void forget(const Key& key);

  UringLoop& loop_;
  Uri uri_;
  ListenParameters parameters_;
  MemoryBudget budget_;
  CmChannel channel_;
  CmId id_;
  std::map<Key, std::shared_ptr<Handshake>> handshakes_;
  std::uint64_t handshakes_begun_ = 0;
  std::size_t unfinished_connections_ = 0;
  Timer listen_again_;
  FdWatcher watcher_;
};

// One path, from its first connection until its INFO_REQ.
class CmListener::Handshake final : private Endpoint::Handler {
 public:
  Handshake(CmListener& listener, Key key, rdma_cm_id* id, const rtrs::ConnectRequest& request)
      : listener_(listener),
        key_(std::move(key)),
        number_(listener.handshakes_begun_++),
        known_(rtrs::hello_of(request)),
        expected_(request.connections),
        endpoint_(listener.loop_, Path::create(), describe(id), *this),
        deadline_(listener.loop_, [this] {
          on_failed(Error(ETIMEDOUT, "the handshake failed", "the client did not finish it"));
        }) {
    endpoint_.path().cm_channel = open_cm_channel("cannot accept an RDMA connection");
    endpoint_.path().use_device(id->verbs);
    deadline_.start(listener.parameters_.server.handshake_timeout);
  }

  std::uint64_t number() const { return number_; }
  std::size_t connections() const { return connections_; }

  bool expects(rdma_cm_id* id, const rtrs::ConnectRequest& request) const {
    return request.connection == connections_ && request.connections == expected_ &&
           id->verbs == endpoint_.path().domain->context;
  }

  // Takes the id unless it throws before the connection can be accepted.
  void add(CmId& id) {
    Path& path = endpoint_.path();
    const Limits limits = listener_.parameters_.server.limits;
    const bool is_control = connections_ == 0;
    if (rdma_migrate_id(id.get(), path.cm_channel.get()) != 0) {
      throw Error(errno, "cannot accept an RDMA connection");
    }
    QueuePair& connection =
        path.add_connection(id.get(), is_control ? control_queue_sizes(limits.queue_depth)
                                                 : server_queue_sizes(limits.queue_depth));
    rdma_cm_id* taken = path.ids.emplace_back(std::move(id)).get();
    if (is_control) connection.start_receiving(rtrs::kMaxMessageBytes);
    const auto response = rtrs::acceptance(limits, known_.version);
    rdma_conn_param parameters = connection_parameters(wire_bytes(response));
    if (rdma_accept(taken, &parameters) != 0) {
      throw Error(errno, "cannot accept an RDMA connection");
    }
    connection.shorten_retry_pause();
    ++connections_;
    endpoint_.refresh();
  }

  void close() {
    endpoint_.close();
    deadline_.cancel();
  }

 private:
  // It can overtake the last connection's "established" event, so those are not counted.
  void on_message(ConstBytes message) override {
    auto hello = rtrs::parse_info_request(message, known_);
    if (!hello || connections_ != expected_) throw breach("its greeting is malformed or early");
    auto incoming = make_cm_incoming(endpoint_.release(), std::move(*hello), endpoint_.info(),
                                     listener_.budget_);
    listener_.forget(key_);
    listener_.parameters_.incoming(std::move(incoming));
  }

  void on_failed(const Error& error) override {
    log::at(listener_.parameters_.server.peer_log_level, "RDMA client {}: {}",
            endpoint_.info().peer_address, error.what());
    listener_.forget(key_);
  }

  CmListener& listener_;
  Key key_;
  std::uint64_t number_;
  Hello known_;
  std::size_t expected_;
  std::size_t connections_ = 0;
  Endpoint endpoint_;
  Timer deadline_;
};

std::string_view cm_listen_fix(int code) {
  if (code == EADDRINUSE) return "stop the program that has it, or choose another port";
  if (code == ENODEV || code == EADDRNOTAVAIL) {
    return "use an address of an interface that 'rdma link' shows, or 0.0.0.0 for all of them";
  }
  return code == EACCES ? "choose a port above 1023" : "";
}

CmListener::CmListener(UringLoop& loop, Uri uri, const ListenParameters& parameters)
    : loop_(loop),
      uri_(std::move(uri)),
      parameters_(parameters),
      budget_(MemoryBudget::of(parameters)),
      channel_(open_cm_channel("cannot listen on " + uri_.to_string())),
      listen_again_(loop, [this] { listen_again(); }),
      watcher_(loop, [this](int) { on_ready(); }) {
  check_can_serve(parameters.server);
  int code = try_to_listen();
  for (int attempt = 1; code == EADDRINUSE && attempt < kCmBindAttempts; ++attempt) {
    std::this_thread::sleep_for(kCmBindPause);
    code = try_to_listen();
  }
  if (code != 0) throw Error(code, "cannot listen on " + uri_.to_string(), {}, cm_listen_fix(code));
  watcher_.watch(channel_->fd, POLLIN);
}

int CmListener::try_to_listen() {
  const bool is_gid = uri_.query.contains("gid");
  const SocketAddress address =
      is_gid ? gid_address(uri_.host, uri_.port) : resolve(uri_.host, uri_.port).front();
  CmId id = make_cm_id(channel_.get(), address.family());
  int only_this_family = address.family() == AF_INET6 ? 0 : 1;
  rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only_this_family, sizeof(int));
  if (rdma_bind_addr(id.get(), for_cm(address)) != 0 ||
      rdma_listen(id.get(), parameters_.backlog) != 0) {
    return errno;
  }
  if (!is_gid) uri_.host = address.host();
  uri_.port = ntohs(rdma_get_src_port(id.get()));
  id_ = std::move(id);
  return 0;
}

void CmListener::listen_again() {
  close_removed_devices();
  try {
    if (try_to_listen() == 0) {
      log::info("listening on {} again", uri_.to_string());
      return;
    }
  } catch (const Error& error) {
    log::debug("{}", error.what());
  }
  listen_again_.start(std::chrono::seconds(1));
}

void CmListener::on_ready() {
  const auto event = next_cm_event(channel_.get());
  watcher_.watch(channel_->fd, POLLIN);
  if (!event) return;
  if (event->type == RDMA_CM_EVENT_CONNECT_REQUEST) {
    on_connect_request(CmId(event->id), event->private_data);
  } else if (event->id == id_.get()) {
    log::warning("{} lost its RDMA device or address; waiting for it", uri_.to_string());
    id_.reset();
    listen_again_.start(std::chrono::seconds(1));
  }
}

void CmListener::on_connect_request(CmId id, ConstBytes private_data) {
  const std::string peer = host_of(rdma_get_peer_addr(id.get()));
  const auto request = rtrs::parse_connect_request(private_data);
  const auto refusal = request ? admit(id, *request)
                               : Refusal{RefusalCode::version_mismatch, "it does not speak RTRS 2"};
  if (!refusal) return;
  log::at(parameters_.server.peer_log_level, "refused RDMA client {}: {}", peer,
          to_string(*refusal));
  if (!id) return;
  const auto answer = rtrs::rejection(*refusal, request ? request->extension.agreed_version() : 0);
  rdma_reject(id.get(), answer.data(), static_cast<std::uint8_t>(answer.size()));
}

std::optional<Refusal> CmListener::screen(const rtrs::ConnectRequest& request,
                                          const std::string& peer) const {
  const ServerOptions& options = parameters_.server;
  if (request.connections > options.max_connections_per_path) {
    return Refusal{RefusalCode::out_of_resources,
                   fmt::format("a path may have {} connections", options.max_connections_per_path)};
  }
  if (request.connection != 0 || !parameters_.precheck) return std::nullopt;
  return parameters_.precheck(rtrs::hello_of(request), peer);
}

std::optional<Refusal> CmListener::admit(CmId& id, const rtrs::ConnectRequest& request) {
  const std::string peer = host_of(rdma_get_peer_addr(id.get()));
  if (auto refusal = screen(request, peer)) return refusal;
  const Key key(peer, request.session, request.path, request.attempt);
  try {
    if (request.connection == 0 || handshakes_.contains(key)) make_room_for(key);
    auto found = handshakes_.find(key);
    if (found == handshakes_.end() && request.connection == 0) {
      found = handshakes_.emplace(key, std::make_shared<Handshake>(*this, key, id.get(), request))
                  .first;
    }
    if (found == handshakes_.end() || !found->second->expects(id.get(), request)) {
      return Refusal{RefusalCode::path_in_use, "this connection does not belong to a handshake"};
    }
    found->second->add(id);
    ++unfinished_connections_;
    return std::nullopt;
  } catch (const Error& error) {
    // The id must leave the path's channel before that is closed.
    if (id && rdma_migrate_id(id.get(), channel_.get()) != 0) id.reset();
    forget(key);
    return Refusal{RefusalCode::out_of_resources, error.what()};
  }
}

// The oldest handshakes go, so that silent connections cannot lock a prompt client out.
void CmListener::make_room_for(const Key& key) {
  const ServerOptions& options = parameters_.server;
  const std::size_t most_connections =
      std::size_t{options.max_handshakes} + options.max_connections_per_path;
  const auto others = [&] { return handshakes_.size() - handshakes_.count(key); };
  while (others() > 0 &&
         (others() >= options.max_handshakes || unfinished_connections_ >= most_connections)) {
    const auto oldest = std::ranges::min_element(handshakes_, {}, [&](const auto& entry) {
      return entry.first == key ? UINT64_MAX : entry.second->number();
    });
    log::at(options.peer_log_level, "dropped RDMA client {}: too many handshakes are unfinished",
            std::get<std::string>(oldest->first));
    forget(Key(oldest->first));
  }
}

void CmListener::forget(const Key& key) {
  auto node = handshakes_.extract(key);
  if (node.empty()) return;
  unfinished_connections_ -= node.mapped()->connections();
  node.mapped()->close();
  loop_.dispose(std::move(node.mapped()));
}

}  // namespace

std::unique_ptr<LinkListener> listen_cm(UringLoop& loop, const Uri& uri,
                                        const ListenParameters& parameters) {
  uri.allow_only({"gid"});
  return std::make_unique<CmListener>(loop, uri, parameters);
}

}  // namespace farblk::rdma
