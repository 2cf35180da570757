#include "core/net/dialer.h"
#include "transport/rdma/client_link.h"
#include "transport/rdma/frame_reader.h"
#include "transport/rdma/port.h"
#include "transport/rdma/verbs_link.h"

namespace farblk::rdma {
namespace {

// The queues are made before the server has said how deep its own is.
constexpr std::uint32_t kAssumedQueueDepth = 512;

class VerbsClientLink final : public RdmaClientLink {
 public:
  VerbsClientLink(UringLoop& loop, const Uri& uri, const DialParameters& parameters,
                  ClientLinkEvents& events)
      : RdmaClientLink(loop, Path::create(), events),
        uri_(uri),
        offer_{.hello = parameters.hello},
        reader_(loop, [this](ConstBytes frame, const Error* error) {
          step(error, [&] { on_reply(frame); });
        }) {
    dialer_.emplace(
        loop, uri,
        [this](Fd socket, const Error* error) {
          step(error, [&] { send_offer(std::move(socket)); });
        },
        parameters.first_address);
  }

  void close() override {
    dialer_.reset();
    reader_.cancel();
    socket_.reset();
    RdmaClientLink::close();
  }

 private:
  void step(const Error* error, const std::function<void()>& next) {
    endpoint().guard([&] {
      if (error != nullptr) throw Error(*error);
      next();
    });
  }

  void send_offer(Fd socket) {
    socket_ = std::move(socket);
    LinkInfo& link = endpoint().info();
    link.host_addresses = dialer_->address_count();
    link.local_address = SocketAddress::local_of(socket_.get()).host();
    link.peer_address = SocketAddress::peer_of(socket_.get()).host();
    port_ = choose_port(uri_, link.local_address);
    link.device = port_.device;
    link.device_port = port_.number;
    offer_.address = open_queue_pairs(endpoint().path(), port_, control_queue_sizes(0),
                                      client_queue_sizes(kAssumedQueueDepth));
    register_buffers();
    send_frame(socket_.get(), verbs_exchange::frame_of(offer_));
    reader_.start(socket_.get());
    events().on_resolved();
  }

  void on_reply(ConstBytes frame) {
    const auto reply = verbs_exchange::parse_reply(frame);
    if (!reply) throw breach("its answer is malformed");
    if (const auto* refusal = std::get_if<Refusal>(&*reply)) {
      refuse(*refusal);
      return;
    }
    answer_ = std::get<verbs_exchange::Answer>(*reply);
    connect_queue_pairs(endpoint().path(), port_, offer_.address, answer_.address);
    endpoint().path().socket = std::move(socket_);
    endpoint().refresh();
    // That TCP got through does not show that RDMA does.
    endpoint().send_heartbeat();
  }

  void finish_connecting() {
    const rtrs::Acceptance accepted{.geometry = rtrs::Geometry::of(answer_.welcome.limits),
                                    .version = answer_.welcome.version};
    auto slots = rtrs::cut_into_slots({&answer_.slots, 1}, accepted.geometry);
    if (!slots) throw breach("its list of slots is malformed");
    start(accepted, {std::move(*slots), answer_.welcome});
  }

  void on_heartbeat_answered() override {
    if (is_connected()) {
      RdmaClientLink::on_heartbeat_answered();
    } else {
      finish_connecting();
    }
  }

  // What the server held back for our first heartbeat comes ahead of its answer.
  void on_message(ConstBytes message) override {
    if (!is_connected()) finish_connecting();
    if (endpoint().is_open()) RdmaClientLink::on_message(message);
  }

  Uri uri_;
  Port port_;
  verbs_exchange::Offer offer_;
  verbs_exchange::Answer answer_;
  Fd socket_;
  FrameReader reader_;
  std::optional<Dialer> dialer_;
};

}  // namespace

void check_verbs_uri(const Uri& uri) {
  uri.allow_only({"src", "dev", "port", "gid", "standby"});
  check_port_options(uri);
}

std::unique_ptr<ClientLink> dial_verbs(UringLoop& loop, const Uri& uri,
                                       const DialParameters& parameters, ClientLinkEvents& events) {
  check_any_device("cannot connect to " + uri.to_string());
  return std::make_unique<VerbsClientLink>(loop, uri, parameters, events);
}

}  // namespace farblk::rdma
