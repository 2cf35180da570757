// Links that deliver in order, but as late as the scenario likes. What was sent before a link was
// closed still arrives, as it does with TCP: that is where ghost writes come from.
#pragma once

#include "tests/sim/world.h"
#include "transport/link.h"

namespace farblk::sim {

class Wire;

class SimNetwork final : public Network {
 public:
  explicit SimNetwork(World& world) : world_(world) {}

  // A route is the host name in a path's URI. Holding it also holds new connections. All routes
  // lead to "server" if that listens; otherwise "a1" and "b1" lead to "gateway1".
  void hold_route(const std::string& route, Duration time);
  // These three pick one connection at random.
  void hold_connection(Duration time);
  void cut_connection();
  void cut_client_end(Duration server_learns_after);
  // For a host that loses power: its ends of all connections say nothing more.
  void mute_server();
  void mute_routes(char first_letter);
  // A wrong MTU: a request that carries data blocks its connection, and so may an answer.
  void pass_only_small_packets(Duration time, bool also_answers) {
    small_packets_until_ = world_.now() + time;
    limits_answers_ = also_answers;
  }
  TimePoint small_packets_until() const { return small_packets_until_; }
  void hold_next_welcome(Duration time) { next_welcome_delay_ = time; }

  // Any packet may now and then be seconds late, and so outlive its sender.
  bool dawdles = false;

  // Like an adapter, a client's closed link goes on for a while, and late data lands in its reads.
  bool stops_slowly = false;
  bool hides_slow_stops = false;  // From the session.

  // Takes the fence out: the client hears at once that it is done, and the server nothing.
  bool fakes_fences = false;
  // Makes a client forget the fences that a server owes once it has heard from another: a server
  // that it meets again is shown to it under a new instance.
  bool disguises_servers = false;
  // Exempts a mapping from the check for other writers: each of its opens looks like its first.
  bool hides_earlier_writes = false;
  // Lets a mapping replay whoever else has written: the server hears of no unflushed writes, and
  // the mapping that it is the only writer.
  bool vouches_for_replay = false;
  // The round that the server sees in each open. With 0 it is like one that knows no queues.
  std::optional<std::uint64_t> fixed_round;

  std::unique_ptr<ClientLink> dial(EventLoop& loop, const Uri& uri,
                                   const DialParameters& parameters,
                                   ClientLinkEvents& events) override;
  std::unique_ptr<LinkListener> listen(EventLoop& loop, const Uri& uri,
                                       const ListenParameters& parameters) override;

 private:
  friend class Wire;
  friend class SimListener;
  friend class SimClientLink;
  std::vector<std::shared_ptr<Wire>> wires();
  std::shared_ptr<Wire> random_wire();
  class SimListener* listener_for(const std::string& route);  // Or null.
  Uuid instance_shown(const Uuid& session, const Uuid& instance);

  void land_late_data();

  struct Disguise {
    Uuid real{}, shown{};
  };

  World& world_;
  Duration next_welcome_delay_{};
  TimePoint small_packets_until_;
  bool limits_answers_ = false;
  std::map<Uuid, Disguise> disguises_;  // By session.
  std::map<std::string, TimePoint> held_routes_;
  std::vector<std::weak_ptr<Wire>> wires_;
  std::vector<std::weak_ptr<struct LateReads>> late_reads_;
  std::map<std::string, class SimListener*> listeners_;  // By host.
};

}  // namespace farblk::sim
