#include "transport/client_path.h"

#include "core/log.h"
#include "transport/client_session.h"
#include "transport/path_info.h"

namespace farblk {
namespace {

constexpr Duration kFirstPause = std::chrono::milliseconds(5);
// A kernel server cannot prove that unflushed writes survived a reconnect, so its last path is
// given up about as late as the kernel itself would.
constexpr int kKernelLastPathFactor = 25;

}  // namespace

ClientPath::ClientPath(ClientSession& session, std::uint32_t id, const std::string& uri)
    : session_(session),
      uri_(Uri::parse(uri)),
      info_{.id = id, .uri = uri, .link = uri_.scheme, .standby = uri_.query.contains("standby")},
      incarnation_{.path = session.loop().random_uuid()},
      timer_(session.loop(), [this] { on_timer(); }) {
  session.network().check(uri_, session.options().tls);
  if (uri_.port == 0) {
    throw Error(EINVAL, "cannot use the path " + uri, "port 0 is only for listeners",
                "use the port that the server printed");
  }
  info_.peer.address = uri_.host;
}

PathInfo ClientPath::info() const {
  PathInfo info = info_;
  info.connected = is_up();
  if (is_up()) copy_link_info(link_->info(), info);
  return info;
}

void ClientPath::start() {
  if (state_ != State::stopped) return;
  state_ = State::waiting;
  failed_attempts_ = 0;
  timer_.start({});
}

void ClientPath::stop(std::string_view why) {
  const bool had_link = is_up();
  ClientLink* closed = drop_link();
  state_ = State::stopped;
  leads_elsewhere_ = false;
  timer_.cancel();
  if (!had_link) return;
  info_.last_error = why;
  session_.on_path_down(*this, *closed);
  report(PathEvent::Kind::disconnected, ESHUTDOWN);
}

void ClientPath::retry_after(Duration pause) {
  if (state_ == State::stopped) return;
  stop("the session is trying another server");
  state_ = State::waiting;
  timer_.start(pause);
}

void ClientPath::on_timer() {
  if (state_ == State::waiting) {
    connect();
  } else if (link_->info().arrivals > 0 && !std::exchange(timeout_extended_, true)) {
    timer_.start(session_.options().connect_timeout * kAnsweredTimeoutFactor);
  } else {
    on_failed(Error(ETIMEDOUT, "cannot connect to " + uri_.to_string(), "no answer came",
                    "check the address, the network and any firewall"));
  }
}

void ClientPath::connect() {
  state_ = State::connecting;
  timeout_extended_ = false;
  ++incarnation_.count;
  timer_.start(session_.options().connect_timeout);
  try {
    DialParameters parameters = session_.dial_parameters(incarnation_, first_address_);
    parameters.hello.may_create_session = !session_.is_connected();
    parameters.leftover = &leftover_;
    link_ = session_.network().dial(session_.loop(), uri_, parameters, *this);
    if (link_->has_own_deadlines()) timer_.cancel();
    for (const auto& memory : session_.memory()) link_->add_memory(memory);
  } catch (const Error& error) {
    on_failed(error);
  }
}

// An attempt has failed only once each of the host's addresses has.
bool ClientPath::try_another_address() {
  if (state_ != State::connecting || !link_) return false;
  ++first_address_;
  if (++addresses_failed_ >= link_->info().host_addresses) return false;
  drop_link();
  state_ = State::waiting;
  timer_.start({});
  return true;
}

ClientLink* ClientPath::drop_link() {
  heartbeat_sent_.reset();
  silent_ticks_ = 0;
  ClientLink* link = link_.get();
  if (link == nullptr) return nullptr;
  link->close();
  session_.loop().dispose(std::move(link_));
  return link;
}

void ClientPath::go_down(int error, std::string why, std::optional<Refusal> refusal) {
  const bool had_link = is_up();
  ClientLink* closed = drop_link();
  addresses_failed_ = 0;
  leads_elsewhere_ =
      refusal && refusal->code == RefusalCode::unknown_session && session_.is_connected();
  if (leads_elsewhere_) why = "it leads to another server than the one in use";
  if (leads_elsewhere_) {
    failed_attempts_ = 0;  // A spare server must not use up the path's attempts.
  } else if (!had_link) {
    ++failed_attempts_;
    if (was_up_) ++info_.stats.failed_reconnects;
  }
  // The first failure reaches the application alone, which may well end with it as its message.
  const bool is_news = had_link || (why != info_.last_error && was_up_);
  info_.last_error = std::move(why);
  if (is_news) {
    log::at(session_.options().peer_log_level, "session {}: path {} is down: {}", session_.name(),
            info_.uri, info_.last_error);
  }

  const int most = session_.max_reconnect_attempts();
  const bool gives_up = most >= 0 && failed_attempts_ >= most && !leads_elsewhere_;
  state_ = gives_up ? State::stopped : State::waiting;
  pause_ =
      std::min<Duration>(std::max(pause_ * 2, kFirstPause), session_.options().reconnect_delay);
  timer_.cancel();
  if (state_ == State::waiting) timer_.start(pause_);

  if (had_link) {
    // Made first, so that it still counts the requests that were in flight.
    PathEvent event{.kind = PathEvent::Kind::disconnected, .path = info(), .error = error};
    session_.on_path_down(*this, *closed);
    session_.report(std::move(event));
  } else {
    const auto kind = refusal ? PathEvent::Kind::refused : PathEvent::Kind::failed;
    report(kind, error, std::move(refusal));
  }
}

void ClientPath::report(PathEvent::Kind kind, int error, std::optional<Refusal> refusal) {
  session_.report({.kind = kind, .path = info(), .error = error, .refusal = std::move(refusal)});
}

void ClientPath::tick(bool is_only_path) {
  if (!is_up()) return;
  const std::uint64_t arrivals = link_->info().arrivals;
  const bool heard = std::exchange(arrivals_seen_, arrivals) != arrivals;
  if (!heartbeat_sent_) {
    heartbeat_sent_ = session_.loop().now();
    link_->send_heartbeat();
    return;
  }
  silent_ticks_ = heard ? 0 : silent_ticks_ + 1;
  const int factor = is_only_path && !peer().is_farblk ? kKernelLastPathFactor : 1;
  if (silent_ticks_ >= kTicksPerTimeout * factor) {
    on_failed(Error(ETIMEDOUT, "connection lost", "the server fell silent"));
  }
}

void ClientPath::fail_checksum() {
  ++info_.stats.checksum_errors;
  // Nothing else that this connection says can be trusted, so its requests go the way of any
  // failed path's.
  on_failed(Error(EBADMSG, "connection dropped", "a checksum does not match"));
}

void ClientPath::on_resolved() {
  copy_link_info(link_->info(), info_);
  report(PathEvent::Kind::resolved);
}

void ClientPath::on_accepted_by_kernel() { session_.on_accepted_by_kernel(*this); }

void ClientPath::on_connected(const Welcome& welcome) {
  if (const auto refusal = session_.objection_to(welcome)) {
    on_refused(*refusal);
    return;
  }
  timer_.cancel();
  state_ = State::up;
  leads_elsewhere_ = false;
  failed_attempts_ = 0;
  copy_link_info(link_->info(), info_);
  info_.peer.hostname = welcome.hostname;
  info_.peer.is_farblk = welcome.version != 0;
  info_.last_error.clear();
  if (std::exchange(was_up_, true)) {
    ++info_.stats.reconnects;
    log::info("session {}: path {} is up again", session_.name(), info_.uri);
  }
  report(PathEvent::Kind::connected);
  session_.on_path_up(*this, welcome);
}

void ClientPath::on_refused(const Refusal& refusal) {
  go_down(errno_of(refusal.code), "refused: " + to_string(refusal), refusal);
}

void ClientPath::on_response(const LinkResponse& response) {
  session_.on_response(*this, response);
}

void ClientPath::on_heartbeat_answered() {
  if (!heartbeat_sent_) return;
  info_.latency = session_.loop().now() - *heartbeat_sent_;
  heartbeat_sent_.reset();
  silent_ticks_ = 0;
  // Only now, or a server that accepts and drops at once would be retried without a pause.
  pause_ = {};
}

void ClientPath::on_control(ConstBytes message) { session_.on_control(*this, message); }

void ClientPath::on_failed(const Error& error) {
  if (!try_another_address()) go_down(error.code(), error.what());
}

}  // namespace farblk
