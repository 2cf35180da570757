// A user works through two or three gateways of one image, while they die, hang and are cut off.
#include <fmt/format.h>

#include "core/log.h"
#include "tests/sim/cluster.h"
#include "tests/sim/scenario.h"
#include "tests/sim/server.h"
#include "tests/sim/user.h"

namespace farblk::sim {
namespace {

class GatewayScenario {
 public:
  GatewayScenario(std::uint64_t seed, Sabotage sabotage) : world_(seed) {
    for (std::uint64_t left = 2 + world_.below(2); left > 0; --left) gateways_.emplace_back(world_);
    cluster_.has_blocklist = sabotage != Sabotage::blocklist;
    cluster_.shows_claims = sabotage != Sabotage::claims_across_gateways;
    ledger_.blocking_is_justified = !cluster_.shows_claims;
    cluster_.on_write = [this](Stamp stamp) { check_write(stamp); };
    ledger_.medium_of = [this](const std::string&) -> Medium& { return cluster_.medium; };
    for (std::size_t index = 0; index < gateways_.size(); ++index) start_gateway(index);
    add_user('a', gateways_.size()).start();
    await_service(kPatience);
  }

  Outcome run() {
    for (std::uint64_t left = 3 + world_.below(8); left > 0 && world_.violation().empty(); --left) {
      pass(world_.up_to(world_.one_in(2) ? 3s : 100ms));
      const std::uint64_t choice = world_.below(10);
      if (choice < 5) {
        upset(world_.below(gateways_.size()), world_.up_to(8s));
      } else if (choice == 5) {
        network_.cut_connection();
      } else if (choice == 6) {
        owner().crash();
        owner().start();
      } else if (choice == 7) {
        bring_rival();
      } else {
        let_all_heal();
        choice == 8 ? expect_quick_move() : expect_stranger_to_change_nothing();
      }
    }
    let_all_heal();
    owner().paused = true;
    world_.run_until([&] { return owner().is_idle(); }, kPatience);
    owner().check_holds("the final disk", cluster_.medium.stable, owner().answered_writes());
    return {.violation = world_.violation(), .writes = ledger_.writes, .terms = cluster_.terms};
  }

 private:
  struct Host {
    explicit Host(World& world) : site(world) {}
    Site site;
    std::shared_ptr<ClusterImage> image;
    std::unique_ptr<SimServer> server;
  };
  static constexpr Duration kPatience = 120s;

  User& owner() { return users_.front(); }
  void pass(Duration time) {
    world_.run_until([] { return false; }, time);
  }

  void start_gateway(std::size_t index) {
    Host& host = gateways_[index];
    host.server.reset();
    host.image = std::make_shared<ClusterImage>(world_, cluster_);
    host.site.put("/image", [&host] { return host.image; });
    host.server =
        std::make_unique<SimServer>(world_, network_, host.site,
                                    SimServer::Options{.host = fmt::format("gateway{}", index),
                                                       .exports = {sim_export("disk", "/image")}});
  }

  // It has paths to so many gateways.
  User& add_user(char letter, std::size_t paths) {
    ClientOptions options{.outage_limit = kForever};
    for (std::size_t path = 0, first = world_.below(gateways_.size()); path < paths; ++path)
      options.paths.push_back(fmt::format("tcp://{}{}", letter, (first + path) % gateways_.size()));
    last_writes_.emplace_back();
    return users_.emplace_back(
        world_, network_, ledger_, users_.size(), options,
        RemoteOptions{.export_name = "disk", .queues = 1 + world_.below(2), .replay = {0, {}}});
  }

  void check_write(Stamp stamp) {
    const Stamp old = cluster_.medium.stable[stamp.block];
    if (old.writer == stamp.writer && old.serial > stamp.serial)
      world_.report(
          fmt::format("corruption: write {} landed on write {}", stamp.serial, old.serial));
    for (std::size_t other = 0; other < users_.size(); ++other) {
      if (other != stamp.writer && last_writes_[other] > users_[stamp.writer].accepted_at())
        world_.report(fmt::format("corruption: user {} wrote over user {}", stamp.writer, other));
    }
    last_writes_[stamp.writer] = world_.now();
  }

  // It is killed, or loses its clients, or the cluster, or both, as when it hangs.
  void upset(std::size_t index, Duration time) {
    const std::uint64_t how = world_.below(4);
    log::info("fault: gateway {} is upset in way {}", index, how);
    healed_at_ = std::max(healed_at_, world_.now() + time);
    Host& host = gateways_[index];
    if (how != 2) network_.hold_route(fmt::format("a{}", index), time);
    if (how == 0) return start_gateway(index);
    if (how == 1) return;
    host.image->cut_off_until = world_.now() + time;
    host.server->control().helpers_hang_until = world_.now() + time;
  }

  void await_service(Duration limit) {
    const TimePoint since = world_.now();
    const auto is_over = [&] {
      return owner().has_had_an_answer_since(since) || owner().state() == RemoteState::blocked;
    };
    if (!world_.run_until(is_over, limit)) world_.report("the mapping was not served in time");
  }

  void let_all_heal() {
    log::info("all heals");
    pass(std::max(healed_at_, world_.now()) - world_.now() + 5s);
    for (int attempt = 0; attempt < 10; ++attempt) {
      await_service(kPatience);
      if (owner().state() != RemoteState::blocked) return;
      owner().paused = true;
      world_.run_until([&] { return owner().is_idle(); }, kPatience);
      owner().resume();
      pass(2s);
      owner().paused = false;
    }
    world_.report("the mapping never worked again");
  }

  void expect_quick_move() {
    pass(2s);
    for (std::size_t index = 0; index < gateways_.size(); ++index) {
      if (gateways_[index].server->volume().is_served_elsewhere()) continue;
      upset(index, 8s);
      pass(10ms);
      return await_service(5s);
    }
  }

  void expect_stranger_to_change_nothing() {
    pass(2s);
    const std::uint64_t terms = cluster_.terms;
    User& stranger = add_user('b', 1);
    stranger.start();
    pass(world_.up_to(5s));
    stranger.crash();
    if (cluster_.terms != terms) world_.report("a stranger has disturbed the rightful writer");
  }

  void bring_rival() {
    log::info("fault: a rival maps the disk");
    ledger_.blocking_is_justified = true;
    const Duration time = world_.up_to(12s);
    healed_at_ = std::max(healed_at_, world_.now() + time);
    for (const char* route : {"a0", "a1", "a2"}) network_.hold_route(route, time);
    pass(world_.up_to(8s));
    User& rival = add_user('b', 1);
    rival.start();
    pass(world_.up_to(4s));
    rival.crash();
  }

  World world_;
  SimNetwork network_{world_};
  Cluster cluster_;
  std::deque<Host> gateways_;
  Ledger ledger_;
  std::deque<User> users_;
  std::vector<TimePoint> last_writes_;  // By user.
  TimePoint healed_at_;
};

}  // namespace

Outcome run_gateway_scenario(std::uint64_t seed, Sabotage sabotage) try {
  return GatewayScenario(seed, sabotage).run();
} catch (const Abort& abort) {
  return {abort.violation};
}

}  // namespace farblk::sim
