#include "core/net/dialer.h"
#include "transport/rdma/dialing_link.h"
#include "transport/rdma/frame_reader.h"
#include "transport/rdma/port.h"
#include "transport/rdma/verbs_link.h"

namespace farblk::rdma {
namespace {

// The queues are made before the server has said how deep its own is.
constexpr std::uint32_t kAssumedQueueDepth = 512;

class VerbsClientLink final : public DialingLink {
 public:
  VerbsClientLink(SystemLoop& loop, const Uri& uri, const DialParameters& parameters,
                  ClientLinkEvents& events)
      : DialingLink(loop, uri, parameters, events),
        uri_(uri),
        hello_(parameters.hello),
        reader_(loop, [this](ConstBytes frame, const Error* error) {
          step(error, [&] { on_reply(frame); });
        }) {
    endpoint().build([action = action()](Path& /*path*/) { check_any_device(action); },
                     [this, first = parameters.first_address] { dial(first); });
  }

  void close() override {
    dialer_.reset();
    reader_.cancel();
    socket_.reset();
    DialingLink::close();
  }

 private:
  void step(const Error* error, const std::function<void()>& next) {
    endpoint().guard([&] {
      if (error != nullptr) throw Error(*error);
      next();
    });
  }

  void dial(std::size_t first_address) {
    expect(Awaited::first_contact, no_answer());
    dialer_.emplace(
        loop(), uri_,
        [this](Fd socket, const Error* error) {
          step(error, [&] { open_queues(std::move(socket)); });
        },
        first_address);
  }

  void open_queues(Fd socket) {
    socket_ = std::move(socket);
    LinkInfo& link = endpoint().info();
    link.host_addresses = dialer_->address_count();
    link.local_address = SocketAddress::local_of(socket_.get()).host();
    link.peer_address = SocketAddress::peer_of(socket_.get()).host();
    endpoint().build(
        [uri = uri_, address = link.local_address, traffic = traffic()](Path& path) {
          return open_queue_pairs(path, choose_port(uri, address), traffic, control_queue_sizes(0),
                                  client_queue_sizes(kAssumedQueueDepth));
        },
        [this](const VerbsEnd& end) {
          end_ = end;
          register_buffers([this] { send_offer(); });
        });
  }

  void send_offer() {
    endpoint().info().device = end_.port.device;
    endpoint().info().device_port = end_.port.number;
    send_frame(socket_.get(),
               verbs_exchange::frame_of(verbs_exchange::Offer{end_.address, hello_, end_.traffic}));
    reader_.start(socket_.get());
    expect(Awaited::registration, no_answer());
    events().on_resolved();
  }

  void on_reply(ConstBytes frame) {
    const auto reply = verbs_exchange::parse_reply(frame);
    if (!reply) throw breach("its answer is malformed");
    if (const auto* refusal = std::get_if<Refusal>(&*reply)) return refuse(*refusal);
    const auto& answer = std::get<verbs_exchange::Answer>(*reply);
    const rtrs::Acceptance accepted{.geometry = rtrs::Geometry::of(answer.welcome.limits),
                                    .version = answer.welcome.version};
    const auto slots = rtrs::cut_into_slots({&answer.slots, 1}, accepted.geometry);
    if (!slots) throw breach("its list of slots is malformed");
    endpoint().path().socket = std::move(socket_);
    endpoint().build(
        [end = end_, remote = answer.address](Path& path) {
          connect_queue_pairs(path, end, remote);
          return path.connections.front().query_mtu();
        },
        [this, accepted, response = rtrs::InfoResponse{*slots, answer.welcome}](std::uint32_t mtu) {
          set_mtu(mtu);
          prove_path(accepted, response);
        });
  }

  Uri uri_;
  Hello hello_;
  VerbsEnd end_;
  Fd socket_;
  FrameReader reader_;
  std::optional<Dialer> dialer_;
};

}  // namespace

void check_verbs_uri(const Uri& uri) {
  uri.allow_only(
      {"src", "dev", "port", "gid", "tos", "ack-timeout", "mtu", "sl", "pkey", "standby"});
  check_port_options(uri);
}

std::unique_ptr<ClientLink> dial_verbs(SystemLoop& loop, const Uri& uri,
                                       const DialParameters& parameters, ClientLinkEvents& events) {
  return std::make_unique<VerbsClientLink>(loop, uri, parameters, events);
}

}  // namespace farblk::rdma
