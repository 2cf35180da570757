#include "nvme/server.h"

#include <algorithm>

#include "core/log.h"
#include "core/net/acceptor.h"

namespace farblk::nvme {
namespace {

// Only a refusal for good removes the device from a host that has it.
ConnectFailure failure_of(const Refusal& refused) {
  const Status not_allowed = retry_after(NVME_SC_CONNECT_INVALID_HOST, NVME_SCT_CMD_SPECIFIC);
  switch (refused.kind) {
    case Refusal::Kind::not_allowed:
      return {not_allowed, 0, refused.reason};
    case Refusal::Kind::for_good:
      return {static_cast<Status>(not_allowed | NVME_SC_DNR), 0, refused.reason};
    case Refusal::Kind::not_now:
      break;
  }
  return {retry_after(NVME_SC_CONNECT_CTRL_BUSY, NVME_SCT_CMD_SPECIFIC), 0, refused.reason};
}

}  // namespace

void check_listener(const Uri& uri) {
  uri.allow_only({});
  if (!uri.path.empty()) {
    throw Error(EINVAL, "cannot listen on " + uri.to_string(), "a listener names no export",
                "write it like nvme+tcp://HOST[:PORT]");
  }
}

Server::Server(EventLoop& loop, Subsystems& subsystems, ServerOptions options)
    : loop_(SystemLoop::of(loop)),
      subsystems_(subsystems),
      options_(std::move(options)),
      succession_(loop, controllers_) {}

std::shared_ptr<void> Server::accept_from(Fd listener, bool requires_tls) {
  if (requires_tls && !credentials_) credentials_ = load_server_credentials(options_.tls);
  probe_silent_peers(listener.get());
  return std::make_shared<Acceptor>(loop_, std::move(listener),
                                    [this, requires_tls, counted = listeners_](Fd host) {
                                      adopt_connection(std::move(host), requires_tls);
                                    });
}

void Server::adopt_connection(Fd socket, bool requires_tls) try {
  if (is_shutting_down_) return;
  // Refusing the newcomer instead would let silent connections lock everyone out.
  if (!newcomers_.empty() && newcomers_.size() >= options_.max_handshakes) {
    newcomers_.begin()->second->abandon("too many hosts are connecting, and it was the oldest");
    newcomers_.erase(newcomers_.begin());
  }
  const std::uint64_t number = ++newcomers_seen_;
  newcomers_.emplace(
      number, std::make_unique<Newcomer>(
                  loop_, Newcomer::Setup{.socket = std::move(socket),
                                         .credentials = requires_tls ? credentials_ : nullptr,
                                         .pool = pool_,
                                         .time_limit = options_.handshake_time,
                                         .applies = [this, number] { on_application(number); },
                                         .gone = [this, number] { newcomers_.erase(number); }}));
} catch (const Error& error) {
  log::error("cannot take an NVMe host: {}", error.what());
}

Newcomer* Server::waiting(std::uint64_t number) const {
  const auto found = newcomers_.find(number);
  if (found == newcomers_.end() || !found->second->is_waiting()) return nullptr;
  Newcomer& newcomer = *found->second;
  const auto& proof = newcomer.applicant().proof;
  if (!proof || credentials_->trusts(*proof)) return &newcomer;
  newcomer.abandon("its key has just been taken away");
  return nullptr;
}

void Server::on_application(std::uint64_t number) {
  Newcomer* newcomer = waiting(number);
  if (newcomer == nullptr) return;
  const Connect& connect = newcomer->applicant().connect;
  if (connect.queue != 0) return add_io_queue(*newcomer);
  if (connect.subsystem_nqn != kDiscoveryNqn) return make_controller(number);
  if (discoverers_.size() >= options_.max_handshakes) {
    controllers_.at(discoverers_.front())->close();
    discoverers_.pop_front();
  }
  start_controller(*newcomer, discoverers_.emplace_back(unused_controller_id()), nullptr);
}

void Server::make_controller(std::uint64_t number) {
  const Applicant& applicant = newcomers_.at(number)->applicant();
  if (const auto failure = limit_reached(applicant.peer))
    return newcomers_.at(number)->refuse(*failure);
  // There is no write to ask about until the controller is there, and none after its end.
  const auto made = std::make_shared<std::function<void(const Subsystems::Verdict&)>>();
  const auto confirm_path = [made](const Subsystems::Verdict& done) { (*made)(done); };
  const auto connected = [this, number, made](const std::shared_ptr<Namespace>& disk,
                                              const Refusal& refused) {
    Newcomer* newcomer = waiting(number);
    if (newcomer == nullptr) return disk ? disk->close(false, [] {}) : void();
    if (!disk) return newcomer->refuse(failure_of(refused));
    const std::uint16_t id = unused_controller_id();
    start_controller(*newcomer, id, disk);
    *made = lifeline_.guard([this, id, own = disk.get()](const Subsystems::Verdict& done) {
      const auto found = controllers_.find(id);
      if (found != controllers_.end() && found->second->disk() == own && found->second->has_disk())
        succession_.confirm(*found->second, done);
    });
  };
  subsystems_.connect({applicant.connect.subsystem_nqn, applicant.peer, applicant.connect.host_id,
                       fmt::format("{}>{}:{}", applicant.peer.address, applicant.listener.host(),
                                   applicant.listener.port()),
                       confirm_path},
                      lifeline_.guard(connected));
}

void Server::start_controller(Newcomer& newcomer, std::uint16_t id,
                              const std::shared_ptr<Namespace>& disk) try {
  const auto ended = [this, id] {
    const auto controller = std::move(controllers_.extract(id).mapped());
    if (const Namespace* had = controller->disk(); had != nullptr && !is_shutting_down_)
      log::info("{} has left export '{}'", describe_host(controller->applicant().peer),
                had->description().export_name);
    discoverers_.remove(id);
    finish_shutdown();
  };
  auto view = disk ? disk->open(loop_) : nullptr;
  controllers_.emplace(
      id, std::make_unique<Controller>(
              loop_, Controller::Setup{id, newcomer.applicant(), newcomer.admit(), subsystems_,
                                       disk, std::move(view), lifeline_.guard(ended)}));
  if (disk)
    log::info("{} has connected to export '{}'", describe_host(newcomer.applicant().peer),
              disk->description().export_name);
} catch (const Error& error) {
  discoverers_.remove(id);
  newcomer.abandon(error.what());
  if (disk) disk->close(false, [] {});
}

void Server::add_io_queue(Newcomer& newcomer) {
  const Applicant& applicant = newcomer.applicant();
  const auto found = controllers_.find(applicant.connect.controller);
  auto failure =
      found == controllers_.end() ? unknown_controller() : found->second->objection_to(applicant);
  if (!failure) failure = limit_reached(applicant.peer);
  if (failure) return newcomer.refuse(*failure);
  found->second->add_io_queue(newcomer, least_busy_worker(*found->second));
}

std::optional<ConnectFailure> Server::limit_reached(const Peer& peer) const {
  std::size_t all = 0, from_there = 0;
  for (const auto& [id, controller] : controllers_) {
    const std::size_t connections =
        controller->disk() != nullptr ? 1 + controller->io_queues().size() : 0;
    all += connections;
    from_there += controller->applicant().peer.address == peer.address ? connections : 0;
  }
  if (all >= options_.max_connections || controllers_.size() >= kLastControllerId / 2)
    return failure_of(
        {Refusal::Kind::not_now, fmt::format("the server has its limit of {} connections", all)});
  if (from_there < options_.max_connections_per_address) return std::nullopt;
  return failure_of({Refusal::Kind::not_now,
                     fmt::format("{} has its limit of {} connections", peer.address, from_there)});
}

// The controllers of all gateways of a disk must differ in their ids, and so must those from before
// a restart. Chance sees to that, but for one case in 65,000, in which a host has to connect again.
std::uint16_t Server::unused_controller_id() const {
  while (true) {
    const auto id = from_wire<std::uint16_t>(loop_.random_uuid());
    if (id != 0 && id <= kLastControllerId && !controllers_.contains(id)) return id;
  }
}

// First among the controller's own queues, since those are busy at the same time.
SystemLoop& Server::least_busy_worker(const Controller& controller) const {
  std::map<const EventLoop*, std::pair<std::size_t, std::size_t>> queues;  // Its own, and all.
  for (const auto& [id, one] : controllers_) {
    for (const auto& [number, queue] : one->io_queues()) {
      queues[&queue->worker()].first += one.get() == &controller ? 1 : 0;
      ++queues[&queue->worker()].second;
    }
  }
  return SystemLoop::of(
      *std::ranges::min(options_.workers, {}, [&](EventLoop* worker) { return queues[worker]; }));
}

std::vector<ControllerReport> Server::controllers() const {
  std::vector<ControllerReport> reports;
  for (const auto& [id, controller] : controllers_) {
    if (!controller->has_disk()) continue;
    const Namespace& disk = *controller->disk();
    reports.push_back({id, controller->applicant().peer, disk.description().export_name,
                       controller->io_queues().size(), disk.is_writer(), disk.is_preferred(),
                       disk.description().read_only});
  }
  return reports;
}

void Server::reload_tls(const TlsOptions& tls) {
  if (credentials_) credentials_ = load_server_credentials(tls);
  options_.tls = tls;
  for (const auto& [id, controller] : controllers_) {
    const auto& proof = controller->applicant().proof;
    if (proof && !credentials_->trusts(*proof)) controller->close("its key has been taken away");
  }
}

void Server::shutdown(std::function<void()> done) {
  is_shutting_down_ = true;
  shut_down_ = std::move(done);
  newcomers_.clear();
  for (const auto& [id, controller] : controllers_) controller->close();
  finish_shutdown();
}

void Server::finish_shutdown() {
  if (shut_down_ && controllers_.empty())
    loop_.post(lifeline_.guard(std::exchange(shut_down_, {})));
}

}  // namespace farblk::nvme
