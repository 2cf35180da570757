#include <fmt/format.h>

#include <algorithm>

#include "core/net/resolver.h"
#include "core/text.h"
#include "transport/rdma/client_link.h"
#include "transport/rdma/cm_link.h"

namespace farblk::rdma {
namespace {

constexpr int kResolveMilliseconds = 30'000;  // The session gives up sooner.
constexpr int kRejectedByConsumer = 28;

std::optional<SocketAddress> source_address(const Uri& uri) {
  const std::string source = uri.value("src");
  if (source.empty()) return std::nullopt;
  if (uri.query.contains("gid")) return gid_address(source, 0);
  if (!is_numeric_host(source)) {
    throw Error(EINVAL, fmt::format("bad address '{}'", uri.to_string()),
                "src must be a numeric address of this machine");
  }
  return resolve(source, 0).front();
}

Path::Pointer path_with_cm_channel(const Uri& uri) {
  Path::Pointer path = Path::create();
  path->cm_channel = open_cm_channel("cannot connect to " + uri.to_string());
  return path;
}

// Opens the connections one after another, then asks for the server's slots.
class CmClientLink final : public RdmaClientLink {
 public:
  CmClientLink(UringLoop& loop, const Uri& uri, const DialParameters& parameters,
               ClientLinkEvents& events)
      : RdmaClientLink(loop, path_with_cm_channel(uri), events),
        action_("cannot connect to " + uri.to_string()),
        hello_(parameters.hello),
        source_(source_address(uri)) {
    if (uri.query.contains("gid")) {
      destinations_ = {gid_address(uri.host, uri.port)};
      resolve_address();
      return;
    }
    resolver_.emplace(loop, uri.host, uri.port,
                      [this, first = parameters.first_address](auto addresses, const Error* error) {
                        endpoint().guard([&] {
                          if (error != nullptr) throw Error(*error);
                          destinations_ = std::move(addresses);
                          const std::size_t count = endpoint().info().host_addresses =
                              destinations_.size();
                          std::ranges::rotate(
                              destinations_, destinations_.begin() + std::ptrdiff_t(first % count));
                          resolve_address();
                        });
                      });
  }

 private:
  std::size_t connections_made() { return endpoint().path().connections.size(); }

  // Starts the next connection.
  void resolve_address() {
    Path& path = endpoint().path();
    const SocketAddress& destination = destinations_.front();
    rdma_cm_id* id =
        path.ids.emplace_back(make_cm_id(path.cm_channel.get(), destination.family())).get();
    if (rdma_resolve_addr(id, source_ ? for_cm(*source_) : nullptr, for_cm(destination),
                          kResolveMilliseconds) != 0) {
      try_next_destination(errno);
    }
  }

  Error no_route(int code) const {
    return {EHOSTUNREACH, action_,
            fmt::format("no RDMA device has a route there ({})", errno_text(code)),
            destinations_.front().family() == AF_IB
                ? "gid: is for InfiniBand; on RoCE, use the IP address"
                : "use an address on the RDMA network ('rdma link' shows its interfaces)"};
  }

  void try_next_destination(int code) {
    if (code == ENODEV) close_removed_devices();
    if (destinations_.size() == 1 || connections_made() > 0) throw no_route(code);
    destinations_.erase(destinations_.begin());
    endpoint().path().ids.pop_back();
    resolve_address();
  }

  void on_cm_event(const CmEvent& event) override {
    switch (event.type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        if (rdma_resolve_route(event.id, kResolveMilliseconds) != 0) throw no_route(errno);
        break;
      case RDMA_CM_EVENT_ADDR_ERROR:
        try_next_destination(-event.status);
        break;
      case RDMA_CM_EVENT_ROUTE_ERROR:
        throw no_route(-event.status);
      case RDMA_CM_EVENT_ROUTE_RESOLVED:
        connect(event.id);
        break;
      case RDMA_CM_EVENT_ESTABLISHED:
        on_established(event);
        break;
      case RDMA_CM_EVENT_REJECTED:
        on_rejected(event);
        break;
      default:
        throw error_of(event);
    }
  }

  void connect(rdma_cm_id* id) {
    Path& path = endpoint().path();
    const auto number = static_cast<std::uint16_t>(connections_made());
    if (number == 0) path.use_device(id->verbs);
    if (id->verbs != path.domain->context) throw Error(ENETRESET, action_, "the route changed");
    path.add_connection(id, number == 0 ? control_queue_sizes(0)
                                        : client_queue_sizes(server_.geometry.limits.queue_depth));
    endpoint().refresh();
    const auto request = rtrs::connect_request(hello_, number, kClientConnections);
    rdma_conn_param parameters = connection_parameters(wire_bytes(request));
    if (rdma_connect(id, &parameters) != 0) throw Error(errno, action_);
    if (number > 0) return;
    const std::size_t host_addresses = endpoint().info().host_addresses;
    endpoint().info() = describe(id);
    endpoint().info().host_addresses = host_addresses;
    events().on_resolved();
  }

  void on_established(const CmEvent& event) {
    const auto accepted = rtrs::parse_acceptance(event.private_data);
    if (!accepted) throw Error(EPROTO, action_, "what answers there is not an RTRS server");
    Path& path = endpoint().path();
    path.connections.back().shorten_retry_pause();
    if (connections_made() == 1) server_ = *accepted;
    if (connections_made() < kClientConnections) {
      resolve_address();
      return;
    }
    register_buffers();
    path.connections.front().start_receiving(
        std::max(rtrs::kMaxMessageBytes, rtrs::max_info_response_size(server_.geometry)));
    if (server_.version == 0 && hello_.service != kBlockService) {
      refuse({RefusalCode::unknown_service, "the server is a Linux kernel, which only has disks"});
      return;
    }
    endpoint().send_message(rtrs::info_request(hello_, server_.version));
    has_asked_ = true;
  }

  void on_rejected(const CmEvent& event) {
    const auto refusal = event.status == kRejectedByConsumer
                             ? rtrs::parse_rejection(event.private_data)
                             : std::nullopt;
    if (!refusal) {
      throw Error(ECONNREFUSED, action_, {},
                  "check that the server runs and listens for rdma:// on that address and port");
    }
    refuse(*refusal);
  }

  void on_message(ConstBytes message) override {
    if (is_connected()) {
      RdmaClientLink::on_message(message);
      return;
    }
    const auto body = rtrs::body_of(rtrs::MessageType::refusal, message);
    if (const auto refusal = body && server_.version > 0 ? decode_refusal(*body) : std::nullopt) {
      refuse(*refusal);
      return;
    }
    auto response = rtrs::parse_info_response(message, server_);
    if (!response) throw breach("its list of slots is malformed");
    start(server_, std::move(*response));
  }

  void on_heartbeat_answered() override {
    if (is_connected()) RdmaClientLink::on_heartbeat_answered();
  }

  void on_failed(const Error& error) override {
    if (has_asked_ && !is_connected() && server_.version == 0 && error.code() == ECONNRESET) {
      RdmaClientLink::on_failed(
          Error(ECONNRESET, action_, "the kernel's server hung up on hearing the session's name",
                "choose another, or wait 40 s for it to forget a client that crashed"));
    } else {
      RdmaClientLink::on_failed(error);
    }
  }

  std::string action_;
  Hello hello_;
  std::optional<SocketAddress> source_;
  std::vector<SocketAddress> destinations_;  // The first is the one being tried.
  rtrs::Acceptance server_;
  bool has_asked_ = false;
  std::optional<Resolver> resolver_;
};

}  // namespace

void check_cm_uri(const Uri& uri) {
  uri.allow_only({"src", "gid", "standby"});
  source_address(uri);
  if (uri.query.contains("gid")) gid_address(uri.host, uri.port);
}

std::unique_ptr<ClientLink> dial_cm(UringLoop& loop, const Uri& uri,
                                    const DialParameters& parameters, ClientLinkEvents& events) {
  return std::make_unique<CmClientLink>(loop, uri, parameters, events);
}

}  // namespace farblk::rdma
