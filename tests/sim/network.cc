#include "tests/sim/network.h"

#include <algorithm>
#include <cstring>

#include "protocol/block_extensions.h"
#include "protocol/control.h"

namespace farblk::sim {

struct Packet {
  enum class Kind : std::uint8_t {
    hello,
    welcome,
    refusal,
    request,
    response,
    ping,
    pong,
    control,
    reset
  };
  Kind kind;
  std::vector<std::byte> body, data;
  LinkRequest request;
  LinkResponse response;
};

namespace {

std::vector<std::byte> copy_of(ConstBytes bytes) { return {bytes.begin(), bytes.end()}; }

// Returns whether it is an open.
bool falsify_open(Packet& packet, const SimNetwork& network) {
  auto open = decode<OpenRequest>(packet.body);
  if (!open || open->header != rnbd::kOpenWithEvidence) return false;
  if (network.vouches_for_replay) open->expected.has_unflushed_writes = false;
  if (network.hides_earlier_writes) open->expected.was_writable = false;
  open->round = network.fixed_round.value_or(open->round);
  packet.body = encode(*open);
  return true;
}

void allow_replay(Packet& response) {
  auto reply = decode<OpenReply>(response.data);
  if (!reply) return;
  reply->allows_replay = true;
  std::ranges::copy(encode(*reply), response.data.begin());
}

enum Side : std::uint8_t { kClient, kServer };

}  // namespace

// One connection.
class Wire : public std::enable_shared_from_this<Wire> {
 public:
  struct End {
    SimLoop* loop = nullptr;
    std::function<void(Packet&)> receive;  // Null while nobody listens.
    std::deque<Packet> inbox;
    bool mute = false;
    TimePoint held_until;
  };

  Wire(SimNetwork& network, std::string name) : route(std::move(name)), network_(network) {}

  void send(Side from, Packet packet) {
    if (ends[from].mute) return;
    const Side to = from == kClient ? kServer : kClient;
    ends[to].held_until =
        std::max(ends[to].held_until, network_.world_.now() + extra_delay(packet.kind));
    const bool is_large =
        !packet.data.empty() &&
        (from == kClient ? packet.request.direction == Direction::write : network_.limits_answers_);
    if (is_large)
      ends[to].held_until = std::max(ends[to].held_until, network_.small_packets_until_);
    inject(to, std::move(packet));
  }

  void inject(Side to, Packet packet) {
    ends[to].inbox.push_back(std::move(packet));
    if (ends[to].inbox.size() == 1) deliver_after(to, network_.world_.up_to(300us));
  }

  void hang_up(Side side) {
    if (ends[side].receive) send(side, {Packet::Kind::reset});
    ends[side].receive = nullptr;
    ends[side].loop = nullptr;
  }

  std::array<End, 2> ends;
  std::string route;

 private:
  Duration extra_delay(Packet::Kind kind) {
    if (kind == Packet::Kind::welcome && network_.next_welcome_delay_ != Duration()) {
      return std::exchange(network_.next_welcome_delay_, {});
    }
    const bool is_handshake = kind <= Packet::Kind::refusal;
    World& world = network_.world_;
    return network_.dawdles && world.one_in(is_handshake ? 4 : 300) ? world.up_to(3s) : Duration();
  }

  void deliver_after(Side to, Duration delay) {
    const auto self = shared_from_this();
    network_.world_.after(delay, nullptr, self, [self, to] { self->deliver(to); });
  }

  void deliver(Side to) {
    End& end = ends[to];
    World& world = network_.world_;
    const TimePoint free_at = std::max(end.held_until, network_.held_routes_[route]);
    if (free_at > world.now()) {
      deliver_after(to, free_at - world.now() + world.up_to(20ms));
      return;
    }
    Packet packet = std::move(end.inbox.front());
    end.inbox.pop_front();
    if (!end.inbox.empty()) deliver_after(to, world.up_to(100us));
    if (!end.receive) return;
    const auto receive = end.receive;
    if (end.loop == nullptr) {
      receive(packet);
    } else {
      end.loop->turn([&] { receive(packet); });
    }
  }

  SimNetwork& network_;
};

template <class Interface, Side kSide>
class SimLink : public Interface {
 public:
  SimLink(EventLoop& loop, std::shared_ptr<Wire> wire, LinkEvents& events)
      : wire_(std::move(wire)), events_(events) {
    info_.peer_address = wire_->route;
    wire_->ends[kSide].loop = static_cast<SimLoop*>(&loop);
    wire_->ends[kSide].receive = [this](Packet& packet) { receive(packet); };
  }
  // NOLINTNEXTLINE(bugprone-exception-escape): a failed check should end the test.
  ~SimLink() override { SimLink::close(); }

  const LinkInfo& info() const override { return info_; }
  void send_heartbeat() override { send({Packet::Kind::ping}); }
  bool send_control(ConstBytes message) override {
    send({Packet::Kind::control, copy_of(message)});
    return true;
  }
  void close() override { wire_->hang_up(kSide); }

 protected:
  virtual void on_packet(Packet& packet) = 0;
  void send(Packet packet) {
    if (wire_->ends[kSide].receive) wire_->send(kSide, std::move(packet));
  }

  std::shared_ptr<Wire> wire_;

 private:
  void receive(Packet& packet) {
    ++info_.arrivals;
    if (packet.kind == Packet::Kind::ping) {
      send({Packet::Kind::pong});
    } else if (packet.kind == Packet::Kind::pong) {
      events_.on_heartbeat_answered();
    } else if (packet.kind == Packet::Kind::control) {
      events_.on_control(packet.body);
    } else if (packet.kind == Packet::Kind::reset) {
      wire_->ends[kSide].receive = nullptr;
      events_.on_failed(Error(ECONNRESET, "connection lost"));
    } else {
      on_packet(packet);
    }
  }

  LinkEvents& events_;
  LinkInfo info_;
};

class SimServerLink final : public SimLink<ServerLink, kServer> {
 public:
  SimServerLink(EventLoop& loop, std::shared_ptr<Wire> wire, const Welcome& welcome,
                ServerLinkEvents& events)
      : SimLink(loop, std::move(wire), events),
        server_events_(events),
        slots_(welcome.limits.queue_depth) {
    send({Packet::Kind::welcome, encode(welcome)});
  }

  void respond(const LinkResponse& response) override {
    const Packet& asked = slots_[response.slot];
    const bool has_data = asked.request.direction == Direction::read && response.status == 0;
    send({.kind = Packet::Kind::response,
          .data = copy_of(has_data ? asked.data : ConstBytes()),
          .response = response});
  }

 private:
  void on_packet(Packet& packet) override {
    Packet& slot = slots_[packet.request.slot] = std::move(packet);
    slot.request.header = slot.body;
    slot.request.data = slot.data;
    server_events_.on_request(slot.request);
  }

  ServerLinkEvents& server_events_;
  std::vector<Packet> slots_;
};

class SimIncoming final : public Incoming {
 public:
  SimIncoming(std::shared_ptr<Wire> wire, Hello hello)
      : wire_(std::move(wire)), hello_(std::move(hello)), info_{.peer_address = wire_->route} {}
  // NOLINTNEXTLINE(bugprone-exception-escape): a failed check should end the test.
  ~SimIncoming() override {
    if (wire_) wire_->send(kServer, {Packet::Kind::reset});
  }

  const Hello& hello() const override { return hello_; }
  const LinkInfo& info() const override { return info_; }
  std::unique_ptr<ServerLink> accept(EventLoop& loop, const Welcome& welcome,
                                     ServerLinkEvents& events) override {
    return std::make_unique<SimServerLink>(loop, std::move(wire_), welcome, events);
  }
  void reject(EventLoop& /*loop*/, const Refusal& refusal) override {
    wire_->send(kServer, {Packet::Kind::refusal, encode_refusal(refusal)});
  }

 private:
  std::shared_ptr<Wire> wire_;
  Hello hello_;
  LinkInfo info_;
};

class SimListener final : public LinkListener {
 public:
  SimListener(SimNetwork& network, EventLoop& loop, Uri uri, ListenParameters parameters)
      : network_(network),
        loop_(static_cast<SimLoop&>(loop)),
        uri_(std::move(uri)),
        parameters_(std::move(parameters)) {
    network_.listeners_[uri_.host] = this;
  }
  ~SimListener() override { network_.listeners_.erase(uri_.host); }

  Uri uri() const override { return uri_; }
  void take(const std::shared_ptr<Wire>& wire, const Packet& hello) {
    loop_.turn([&] {
      parameters_.incoming(
          std::make_unique<SimIncoming>(wire, decode<Hello>(hello.body).value_or(Hello())));
    });
  }

 private:
  SimNetwork& network_;
  SimLoop& loop_;
  Uri uri_;
  ListenParameters parameters_;
};

// The buffers that a closed link can still write to.
struct LateReads {
  std::vector<std::shared_ptr<const Region>> memory;
  std::map<std::uint32_t, Bytes> by_slot;
};

struct SimStop final : PendingStop {
  std::shared_ptr<LateReads> reads;
};

class SimClientLink final : public SimLink<ClientLink, kClient> {
 public:
  SimClientLink(SimNetwork& network, EventLoop& loop, std::shared_ptr<Wire> wire,
                const Hello& hello, ClientLinkEvents& events)
      : SimLink(loop, std::move(wire), events),
        network_(network),
        loop_(static_cast<SimLoop&>(loop)),
        client_events_(events),
        session_(hello.session) {
    wire_->ends[kServer].receive = [&network, &wire = *wire_](Packet& packet) {
      wire.ends[kServer].receive = nullptr;
      if (packet.kind != Packet::Kind::hello) return;
      wire.ends[kServer].mute = false;
      if (SimListener* listener = network.listener_for(wire.route)) {
        listener->take(wire.shared_from_this(), packet);
      } else {
        wire.send(kServer, {Packet::Kind::reset});
      }
    };
    send({Packet::Kind::hello, encode(hello)});
  }

  void submit(const LinkRequest& request) override {
    buffers_[request.slot] = request.data;
    if (request.direction == Direction::read) reads_.by_slot[request.slot] = request.data;
    network_.land_late_data();
    Packet packet{Packet::Kind::request, copy_of(request.header), copy_of(request.data), request};
    const bool falsifies =
        network_.hides_earlier_writes || network_.fixed_round || network_.vouches_for_replay;
    is_open_[request.slot] = falsifies && falsify_open(packet, network_);
    send(std::move(packet));
  }

  void add_memory(const std::shared_ptr<const Region>& memory) override {
    reads_.memory.push_back(memory);
  }

  std::unique_ptr<PendingStop> pending_stop(const std::function<void()>& stopped) override {
    if (!network_.stops_slowly) return nullptr;
    World& world = network_.world_;
    auto stop = std::make_unique<SimStop>();
    stop->reads = std::make_shared<LateReads>(reads_);
    network_.late_reads_.push_back(stop->reads);
    if (network_.hides_slow_stops) {
      world.after(world.up_to(100ms), nullptr, stop->reads, [reads = stop->reads] {});
      return nullptr;
    }
    world.after(world.up_to(100ms), &loop_, stop->reads, stopped);
    return stop;
  }

  bool send_control(ConstBytes message) override {
    const auto control = decode_control(message);
    if (!network_.fakes_fences || !control) return SimLink::send_control(message);
    wire_->inject(kClient,
                  {Packet::Kind::control, encode_fence(ControlType::fenced, control->incarnation)});
    return true;
  }

 private:
  void on_packet(Packet& packet) override {
    if (packet.kind == Packet::Kind::welcome) {
      Welcome welcome = decode<Welcome>(packet.body).value_or(Welcome());
      welcome.instance = network_.instance_shown(session_, welcome.instance);
      client_events_.on_connected(welcome);
    } else if (packet.kind == Packet::Kind::refusal) {
      close();
      client_events_.on_refused(decode_refusal(packet.body).value_or(Refusal()));
    } else {
      if (network_.vouches_for_replay && is_open_[packet.response.slot]) allow_replay(packet);
      std::ranges::copy(packet.data, buffers_[packet.response.slot].begin());
      reads_.by_slot.erase(packet.response.slot);
      network_.land_late_data();
      client_events_.on_response(packet.response);
    }
  }

  SimNetwork& network_;
  SimLoop& loop_;
  ClientLinkEvents& client_events_;
  Uuid session_;
  LateReads reads_;
  std::map<std::uint32_t, Bytes> buffers_;
  std::map<std::uint32_t, bool> is_open_;  // By slot.
};

std::unique_ptr<ClientLink> SimNetwork::dial(EventLoop& loop, const Uri& uri,
                                             const DialParameters& parameters,
                                             ClientLinkEvents& events) {
  const auto wire = std::make_shared<Wire>(*this, uri.host);
  wires_.push_back(wire);
  return std::make_unique<SimClientLink>(*this, loop, wire, parameters.hello, events);
}

std::unique_ptr<LinkListener> SimNetwork::listen(EventLoop& loop, const Uri& uri,
                                                 const ListenParameters& parameters) {
  return std::make_unique<SimListener>(*this, loop, uri, parameters);
}

std::vector<std::shared_ptr<Wire>> SimNetwork::wires() {
  std::erase_if(wires_, [](const auto& wire) { return wire.expired(); });
  std::vector<std::shared_ptr<Wire>> live;
  live.reserve(wires_.size());
  for (const auto& wire : wires_) live.push_back(wire.lock());
  return live;
}

std::shared_ptr<Wire> SimNetwork::random_wire() {
  const auto live = wires();
  return live.empty() ? std::make_shared<Wire>(*this, "none") : live[world_.below(live.size())];
}

SimListener* SimNetwork::listener_for(const std::string& route) {
  for (const std::string& host : {std::string("server"), "gateway" + route.substr(1)}) {
    if (const auto found = listeners_.find(host); found != listeners_.end()) return found->second;
  }
  return nullptr;
}

// At the worst moments: just before a buffer is sent, and just after it was filled.
void SimNetwork::land_late_data() {
  std::erase_if(late_reads_, [](const auto& reads) { return reads.expired(); });
  for (const auto& reads : late_reads_) {
    for (const auto& [slot, buffer] : reads.lock()->by_slot)
      std::ranges::fill(buffer, std::byte{0xEE});
  }
}

Uuid SimNetwork::instance_shown(const Uuid& session, const Uuid& instance) {
  if (!disguises_servers) return instance;
  Disguise& disguise = disguises_[session];
  if (disguise.real != instance) disguise = {instance, world_.uuid()};
  return disguise.shown;
}

void SimNetwork::hold_route(const std::string& route, Duration time) {
  held_routes_[route] = world_.now() + time;
}

void SimNetwork::hold_connection(Duration time) {
  const auto wire = random_wire();
  const std::uint64_t directions = 1 + world_.below(3);
  if ((directions & 1) != 0) wire->ends[kClient].held_until = world_.now() + time;
  if ((directions & 2) != 0) wire->ends[kServer].held_until = world_.now() + time;
}

void SimNetwork::cut_connection() {
  const auto wire = random_wire();
  for (const Side side : {kClient, kServer}) {
    wire->inject(side, {Packet::Kind::reset});
    wire->ends[side].mute = true;
  }
}

void SimNetwork::cut_client_end(Duration server_learns_after) {
  const auto wire = random_wire();
  wire->ends[kServer].held_until = world_.now() + server_learns_after;
  world_.after(world_.up_to(50ms), nullptr, wire, [wire] {
    wire->inject(kClient, {Packet::Kind::reset});
    wire->inject(kServer, {Packet::Kind::reset});
  });
}

void SimNetwork::mute_server() {
  for (const auto& wire : wires()) wire->ends[kServer].mute = true;
}

void SimNetwork::mute_routes(char first_letter) {
  for (const auto& wire : wires()) wire->ends[kClient].mute |= wire->route[0] == first_letter;
}

}  // namespace farblk::sim
