#include <arpa/inet.h>
#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <map>
#include <thread>

#include "core/log.h"
#include "transport/rdma/background.h"
#include "transport/rdma/cm_incoming.h"
#include "transport/rdma/cm_link.h"
#include "transport/rdma/cm_request.h"

namespace farblk::rdma {
namespace {

// A killed process keeps its port until the kernel has torn down its io_uring and its queue pairs.
constexpr int kCmBindAttempts = 200;
constexpr std::chrono::milliseconds kCmBindPause{10};

struct BoundId {
  std::shared_ptr<rdma_event_channel> channel;
  CmId id;
  Uri uri;  // With the address and the port that it got.
};

std::string_view cm_listen_fix(int code) {
  if (code == EADDRINUSE) return "stop the program that has it, or choose another port";
  if (code == ENODEV || code == EADDRNOTAVAIL) {
    return "use an address of an interface that 'rdma link' shows, or 0.0.0.0 for all of them";
  }
  return code == EACCES ? "choose a port above 1023" : "";
}

std::shared_ptr<BoundId> bind_and_listen(std::shared_ptr<rdma_event_channel> channel, Uri uri,
                                         int backlog) {
  const bool is_gid = uri.query.contains("gid");
  const SocketAddress address =
      is_gid ? gid_address(uri.host, uri.port) : resolve(uri.host, uri.port).front();
  CmId id = make_cm_id(channel.get(), address.family());
  int only_this_family = address.family() == AF_INET6 ? 0 : 1;
  rdma_set_option(id.get(), RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &only_this_family, sizeof(int));
  if (rdma_bind_addr(id.get(), for_cm(address)) != 0 || rdma_listen(id.get(), backlog) != 0) {
    const int code = errno;
    throw Error(code, "cannot listen on " + uri.to_string(), {}, cm_listen_fix(code));
  }
  if (!is_gid) uri.host = address.host();
  uri.port = ntohs(rdma_get_src_port(id.get()));
  return std::make_shared<BoundId>(BoundId{std::move(channel), std::move(id), std::move(uri)});
}

class CmListener final : public LinkListener {
 public:
  CmListener(SystemLoop& loop, Uri uri, const ListenParameters& parameters);

  // The fabric's options are this end's own, and would mislead a client.
  Uri uri() const override {
    Uri shown = uri_;
    std::erase_if(shown.query, [](const auto& option) { return option.first != "gid"; });
    return shown;
  }

 private:
  class Handshake;
  // The peer's address is part of it, so that nobody else can add a connection to a path.
  using Key = std::tuple<std::string, Uuid, Uuid, std::uint16_t>;

  void listen_again();
  void read_event();
  void on_device_lost();
  void on_connect_request(const CmRequest::Pointer& connection, ConstBytes private_data);
  std::optional<Refusal> admit(const CmRequest::Pointer& connection,
                               const rtrs::ConnectRequest& request);
  std::optional<Refusal> screen(const rtrs::ConnectRequest& request, const std::string& peer) const;
  void make_room_for(const Key& key);
  void forget(const Key& key);

  SystemLoop& loop_;
  Uri uri_;
  ListenParameters parameters_;
  MemoryBudget budget_;
  FabricOptions options_;
  std::shared_ptr<rdma_event_channel> channel_;
  std::shared_ptr<BoundId> bound_;  // Null while its device is missing.
  std::map<Key, std::shared_ptr<Handshake>> handshakes_;
  std::uint64_t handshakes_begun_ = 0;
  std::size_t unfinished_connections_ = 0;
  Offloader helper_;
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
        device_(id->verbs),
        endpoint_(listener.loop_, Path::create(), describe(id), *this),
        deadline_(listener.loop_, [this] {
          on_failed(Error(ETIMEDOUT, "the handshake failed", "the client did not finish it"));
        }) {}

  std::uint64_t number() const { return number_; }
  std::size_t connections() const { return connections_; }

  bool expects(rdma_cm_id* id, const rtrs::ConnectRequest& request) const {
    return request.connection == connections_ && request.connections == expected_ &&
           id->verbs == device_;
  }

  // A kernel makes a connection for each of its CPUs, in turn, so each gets the whole timeout.
  void add(const CmRequest::Pointer& connection) {
    const ServerOptions& server = listener_.parameters_.server;
    ++connections_;
    deadline_.start(server.handshake_timeout);
    endpoint_.build([connection, limits = server.limits, options = listener_.options_](
                        Path& path) { connection->accept(path, limits, options); },
                    [this, &server] { deadline_.start(server.handshake_timeout); });
  }

  void close() {
    endpoint_.close();
    deadline_.cancel();
  }

 private:
  // It can overtake the last connection's "established" event, so those are not counted.
  void on_message(ConstBytes message) override {
    auto hello = rtrs::parse_info_request(message, known_);
    if (!hello || endpoint_.path().connections.size() != expected_) {
      throw breach("its greeting is malformed or early");
    }
    auto incoming =
        make_cm_incoming(endpoint_.release(), std::move(*hello), endpoint_.info(),
                         listener_.budget_, listener_.uri_.query.contains("client-invalidates"));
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
  const ibv_context* device_;
  Endpoint endpoint_;
  Timer deadline_;
};

CmListener::CmListener(SystemLoop& loop, Uri uri, const ListenParameters& parameters)
    : loop_(loop),
      uri_(std::move(uri)),
      parameters_(parameters),
      budget_(MemoryBudget::of(parameters)),
      options_(FabricOptions::of(uri_)),
      channel_(open_cm_channel("cannot listen on " + uri_.to_string())),
      helper_(loop, helpers_for(Chore::build)),
      listen_again_(loop, [this] { listen_again(); }),
      watcher_(loop, [this](int) { read_event(); }) {
  check_can_serve(parameters.server);
  for (int attempt = 1; !bound_; ++attempt) {
    try {
      bound_ = bind_and_listen(channel_, uri_, parameters.backlog);
    } catch (const Error& error) {
      if (error.code() != EADDRINUSE || attempt == kCmBindAttempts) throw;
      std::this_thread::sleep_for(kCmBindPause);
    }
  }
  uri_ = bound_->uri;
  watcher_.watch(channel_->fd, POLLIN);
}

void CmListener::listen_again() {
  helper_.fetch(
      [channel = channel_, uri = uri_, backlog = parameters_.backlog] {
        close_removed_devices();
        return bind_and_listen(channel, uri, backlog);
      },
      [this](std::shared_ptr<BoundId> bound, const Error* error) {
        bound_ = std::move(bound);
        if (error == nullptr) return log::info("listening on {} again", uri_.to_string());
        log::debug("{}", error->what());
        listen_again_.start(std::chrono::seconds(1));
      });
}

void CmListener::read_event() {
  helper_.fetch(
      [channel = channel_] {
        const auto event = next_cm_event(channel.get());
        const bool is_request = event && event->type == RDMA_CM_EVENT_CONNECT_REQUEST;
        return std::pair(event, is_request ? CmRequest::create(channel, event->id) : nullptr);
      },
      [this](const auto& read, const Error* /*error*/) {
        const auto& [event, connection] = read;
        watcher_.watch(channel_->fd, POLLIN);
        if (connection) {
          on_connect_request(connection, event->private_data);
        } else if (event && bound_ && event->id == bound_->id.get()) {
          on_device_lost();
        }
      });
}

void CmListener::on_device_lost() {
  log::warning("{} lost its RDMA device or address; waiting for it", uri_.to_string());
  helper_.offload([lost = std::move(bound_)] { lost->id.reset(); },
                  [this](const Error*) { listen_again_.start(std::chrono::seconds(1)); });
}

void CmListener::on_connect_request(const CmRequest::Pointer& connection, ConstBytes private_data) {
  const std::string peer = host_of(rdma_get_peer_addr(connection->id.get()));
  const auto request = rtrs::parse_connect_request(private_data);
  if (request) connection->version = request->extension.agreed_version();
  const auto refusal = request ? admit(connection, *request)
                               : Refusal{RefusalCode::version_mismatch, "it does not speak RTRS 2"};
  if (!refusal) return;
  log::at(parameters_.server.peer_log_level, "refused RDMA client {}: {}", peer,
          to_string(*refusal));
  connection->refusal = *refusal;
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

std::optional<Refusal> CmListener::admit(const CmRequest::Pointer& connection,
                                         const rtrs::ConnectRequest& request) {
  rdma_cm_id* id = connection->id.get();
  const std::string peer = host_of(rdma_get_peer_addr(id));
  if (auto refusal = screen(request, peer)) return refusal;
  const Key key(peer, request.session, request.path, request.attempt);
  if (request.connection == 0 || handshakes_.contains(key)) make_room_for(key);
  auto found = handshakes_.find(key);
  if (found == handshakes_.end() && request.connection == 0) {
    found = handshakes_.emplace(key, std::make_shared<Handshake>(*this, key, id, request)).first;
  }
  if (found == handshakes_.end() || !found->second->expects(id, request)) {
    return Refusal{RefusalCode::path_in_use, "this connection does not belong to a handshake"};
  }
  found->second->add(connection);
  ++unfinished_connections_;
  return std::nullopt;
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

std::unique_ptr<LinkListener> listen_cm(SystemLoop& loop, const Uri& uri,
                                        const ListenParameters& parameters) {
  uri.allow_only({"gid", "tos", "ack-timeout", "client-invalidates"});
  return std::make_unique<CmListener>(loop, uri, parameters);
}

}  // namespace farblk::rdma
