#include <fmt/format.h>

#include <algorithm>

#include "core/net/resolver.h"
#include "core/text.h"
#include "transport/rdma/background.h"
#include "transport/rdma/cm_link.h"
#include "transport/rdma/dialing_link.h"
#include "transport/rdma/unfinished_path.h"

namespace farblk::rdma {
namespace {

constexpr int kResolveMilliseconds = 30'000;  // The attempt gives up sooner.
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

// Opens the connections one after another, then asks for the server's slots.
class CmClientLink final : public DialingLink {
 public:
  CmClientLink(SystemLoop& loop, const Uri& uri, const DialParameters& parameters,
               ClientLinkEvents& events)
      : DialingLink(loop, uri, parameters, events),
        hello_(parameters.hello),
        leftover_(parameters.leftover),
        has_tos_(uri.query.contains("tos")),
        source_(source_address(uri)),
        next_knock_(loop, [this] { endpoint().guard([&] { knock(); }); }) {
    endpoint().build([action = action()](Path& path) { path.cm_channel = open_cm_channel(action); },
                     [this, uri, first = parameters.first_address] { look_up(uri, first); });
  }

  void close() override {
    unfinished_.reset();
    next_knock_.cancel();
    DialingLink::close();
  }

 private:
  void look_up(const Uri& uri, std::size_t first_address) {
    expect(Awaited::first_contact, no_answer());
    if (uri.query.contains("gid")) {
      destinations_ = {gid_address(uri.host, uri.port)};
      return resolve_address();
    }
    resolver_.emplace(
        loop(), uri.host, uri.port, [this, first_address](auto addresses, const Error* error) {
          endpoint().guard([&] {
            if (error != nullptr) throw Error(*error);
            destinations_ = std::move(addresses);
            const std::size_t count = endpoint().info().host_addresses = destinations_.size();
            std::ranges::rotate(destinations_,
                                destinations_.begin() + std::ptrdiff_t(first_address % count));
            resolve_address();
          });
        });
  }

  // Starts the next connection. The options go into the route, and so reach a RoCE server too.
  void resolve_address() {
    endpoint().build(
        [source = source_, destination = destinations_.front(), traffic = traffic(),
         has_tos = has_tos_](Path& path) {
          if (path.ids.size() > path.connections.size()) path.ids.pop_back();  // It found no route.
          rdma_cm_id* id =
              path.ids.emplace_back(make_cm_id(path.cm_channel.get(), destination.family())).get();
          if (has_tos) set_cm_option(id, RDMA_OPTION_ID_TOS, traffic.tos);
          set_cm_option(id, RDMA_OPTION_ID_ACK_TIMEOUT, traffic.ack_timeout);
          const bool has_failed = rdma_resolve_addr(id, source ? for_cm(*source) : nullptr,
                                                    for_cm(destination), kResolveMilliseconds) != 0;
          return has_failed ? errno : 0;
        },
        [this](int code) {
          expect(Awaited::first_contact, no_answer());
          if (code != 0) try_next_destination(code);
        });
  }

  void resolve_route(rdma_cm_id* id) {
    endpoint().build(
        [id](Path& /*path*/) {
          return rdma_resolve_route(id, kResolveMilliseconds) != 0 ? errno : 0;
        },
        [this](int code) {
          if (code != 0) throw no_route(code);
          expect(Awaited::first_contact, no_answer());
        });
  }

  Error no_route(int code) const {
    return {EHOSTUNREACH, action(),
            fmt::format("no RDMA device has a route there ({})", errno_text(code)),
            destinations_.front().family() == AF_IB
                ? "gid: is for InfiniBand; on RoCE, use the IP address"
                : "use an address on the RDMA network ('rdma link' shows its interfaces)"};
  }

  void try_next_destination(int code) {
    if (code == ENODEV) in_background(Chore::free, close_removed_devices);
    if (destinations_.size() == 1 || connections_made_ > 0) throw no_route(code);
    destinations_.erase(destinations_.begin());
    resolve_address();
  }

  void on_cm_event(const CmEvent& event) override {
    const bool is_from_server =
        event.type == RDMA_CM_EVENT_ESTABLISHED || event.type == RDMA_CM_EVENT_REJECTED;
    if (is_from_server && leftover_ != nullptr) leftover_->reset();
    if (ends_connection(event)) needs_no_sure_disconnect();
    switch (event.type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        resolve_route(event.id);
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
    const QueueSizes sizes = connections_made_ == 0
                                 ? control_queue_sizes(0)
                                 : client_queue_sizes(server_.geometry.limits.queue_depth);
    const auto request = rtrs::connect_request(hello_, connections_made_, kClientConnections);
    endpoint().build(
        [id, sizes, request, action = action()](Path& path) {
          if (!path.device) path.use_device(Device::borrow(id->verbs), id->port_num);
          if (id->verbs != path.device->context()) {
            throw Error(ENETRESET, action, "the route changed");
          }
          path.add_connection(id, sizes);
          rdma_conn_param parameters = connection_parameters(wire_bytes(request));
          if (rdma_connect(id, &parameters) != 0) throw Error(errno, action);
        },
        [this, id] {
          expect(Awaited::connection_manager, no_answer());
          if (connections_made_ > 0) return;
          const std::size_t host_addresses = endpoint().info().host_addresses;
          endpoint().info() = describe(id);
          endpoint().info().host_addresses = host_addresses;
          events().on_resolved();
        });
  }

  void on_established(const CmEvent& event) {
    const auto accepted = rtrs::parse_acceptance(event.private_data);
    if (!accepted) throw Error(EPROTO, action(), "what answers there is not an RTRS server");
    if (++connections_made_ == 1) server_ = *accepted;
    if (server_.version == 0 && !unfinished_) {
      unfinished_ = endpoint().shared_path();
      unfinished_->must_disconnect_surely = true;
      events().on_accepted_by_kernel();
    }
    if (connections_made_ < kClientConnections) return resolve_address();
    if (server_.version == 0 && hello_.service != kBlockService) {
      refuse({RefusalCode::unknown_service, "the server is a Linux kernel, which only has disks"});
      return;
    }
    endpoint().build(
        [geometry = server_.geometry](Path& path) {
          for (QueuePair& connection : path.connections) connection.shorten_retry_pause();
          path.connections.front().start_receiving(
              std::max(rtrs::kMaxMessageBytes, rtrs::max_info_response_size(geometry)));
          return path.connections.front().query_mtu();
        },
        [this](std::uint32_t mtu) {
          set_mtu(mtu);
          // This can fail, so it comes before the server makes a session.
          register_buffers([this] { ask_for_slots(); });
        });
  }

  void ask_for_slots() {
    endpoint().send_message(rtrs::info_request(hello_, server_.version));
    has_asked_ = true;
    // A kernel has registered its slots before it accepted.
    if (server_.version == 0) return expect(Awaited::round_trip, nothing_passes());
    expect(Awaited::registration, no_answer());
    next_knock_.start(time_for(Awaited::round_trip));
  }

  // The server may take long to register its slots, but its adapter acknowledges an empty write at
  // once. So a cut need not cost the whole of that wait. A heartbeat would not do, since its late
  // answer could be taken for the proof of the MTU.
  void knock() {
    if (has_slots()) return;
    next_knock_.start(time_for(Awaited::round_trip));
    if (endpoint().is_building()) return;
    if (endpoint().acknowledged_sends() < 1 + knocks_) {  // The first is the greeting.
      throw Error(ETIMEDOUT, action(), "the server has stopped answering", "check the network");
    }
    ++knocks_;
    endpoint().send(endpoint().path().connections.front(),
                    {.opcode = IBV_WR_RDMA_WRITE, .signal = true});
  }

  void on_rejected(const CmEvent& event) {
    auto refusal = event.status == kRejectedByConsumer ? rtrs::parse_rejection(event.private_data)
                                                       : std::nullopt;
    if (!refusal) {
      throw Error(ECONNREFUSED, action(), {},
                  "check that the server runs and listens for rdma:// on that address and port");
    }
    if (refusal->code == RefusalCode::path_in_use && refusal->details.empty()) {
      refusal->details =
          "the server still has an earlier connection; if a kernel keeps it for over two minutes, "
          "only a new session gets in, so restart the mapping";
    }
    refuse(*refusal);
  }

  void on_message(ConstBytes message) override {
    if (has_slots()) return DialingLink::on_message(message);
    const auto body = rtrs::body_of(rtrs::MessageType::refusal, message);
    if (const auto refusal = body && server_.version > 0 ? decode_refusal(*body) : std::nullopt) {
      return refuse(*refusal);
    }
    auto response = rtrs::parse_info_response(message, server_);
    if (!response || !has_asked_) throw breach("its list of slots is malformed or early");
    needs_no_sure_disconnect();
    prove_path(server_, std::move(*response));
  }

  void needs_no_sure_disconnect() {
    if (unfinished_) std::exchange(unfinished_, nullptr)->must_disconnect_surely = false;
  }

  void on_failed(const Error& error) override {
    const int code = error.code();
    const bool is_cut =
        code == ETIMEDOUT || code == ECOMM || code == EHOSTUNREACH || code == ENETDOWN;
    const bool was_heard = endpoint().acknowledged_sends() > 0;
    // A kernel that has our greeting watches the path, and drops it by itself.
    if (unfinished_ && is_cut && !was_heard && leftover_ != nullptr) {
      *leftover_ = std::make_shared<UnfinishedPath>(loop(), unfinished_);
    }
    const bool awaits_slots = has_asked_ && !has_slots();
    if (awaits_slots && !was_heard && is_given_up(error)) {
      DialingLink::on_failed(nothing_passes());
    } else if (awaits_slots && server_.version == 0) {
      DialingLink::on_failed(why_kernel_sent_no_slots(error, was_heard));
    } else {
      DialingLink::on_failed(error);
    }
  }

  Error why_kernel_sent_no_slots(const Error& error, bool was_heard) const {
    constexpr std::size_t kFitsAnyFabric = 1024;
    const bool is_list_large =
        server_.new_keys && rtrs::max_info_response_size(server_.geometry) > kFitsAnyFabric;
    const bool has_hung_up = error.code() == ECONNRESET;
    if (error.code() == ECOMM && was_heard) {
      return is_list_large ? mtu_too_large({}) : no_answer();
    }
    if (has_hung_up && is_list_large && is_given_up(error)) return mtu_too_large(error.what());
    if (!has_hung_up) return error;
    return {ECONNRESET, action(), "the kernel's server hung up on hearing the session's name",
            "choose another, or wait 40 s for it to forget a client that crashed"};
  }

  Hello hello_;
  std::shared_ptr<void>* leftover_;
  bool has_tos_;  // Without one, the port's default applies.
  std::optional<SocketAddress> source_;
  std::vector<SocketAddress> destinations_;  // The first is the one being tried.
  std::uint16_t connections_made_ = 0;
  rtrs::Acceptance server_;
  bool has_asked_ = false;    // For the slots.
  Path::Pointer unfinished_;  // While a kernel server has the path, but has not sent its slots.
  std::optional<Resolver> resolver_;
  std::uint64_t knocks_ = 0;
  Timer next_knock_;
};

}  // namespace

void check_cm_uri(const Uri& uri) {
  uri.allow_only({"src", "gid", "tos", "ack-timeout", "standby"});
  FabricOptions::of(uri);
  source_address(uri);
  if (uri.query.contains("gid")) gid_address(uri.host, uri.port);
}

std::unique_ptr<ClientLink> dial_cm(SystemLoop& loop, const Uri& uri,
                                    const DialParameters& parameters, ClientLinkEvents& events) {
  return std::make_unique<CmClientLink>(loop, uri, parameters, events);
}

}  // namespace farblk::rdma
