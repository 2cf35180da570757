#include "transport/server_session.h"

#include <algorithm>

#include "core/log.h"
#include "core/net/local_peer.h"
#include "core/system.h"
#include "protocol/control.h"

namespace farblk {

Peer Arrival::peer() const {
  const LinkInfo& link = connection->info();
  return {.address = link.peer_address,
          .hostname = hello().hostname,
          .identity = link.peer_identity,
          .is_farblk = hello().version != 0,
          .is_on_this_machine = link.peer_user != Peer::kUnknownUser ||
                                is_within_machine(link.local_address, link.peer_address),
          .user = link.peer_user};
}

void Arrival::reject(EventLoop& loop, const Refusal& refusal, LogLevel level) const {
  // These two are routine while a client reconnects.
  const bool is_routine =
      refusal.code == RefusalCode::unknown_session || refusal.code == RefusalCode::path_in_use;
  log::at(is_routine ? LogLevel::debug : level, "session {}: refused a path from {}: {}",
          hello().session_name, peer().address, to_string(refusal));
  connection->reject(loop, refusal);
}

ServerSession::ServerSession(EventLoop& loop, std::shared_ptr<const ServerOptions> options,
                             Service& service, const Arrival& first, std::function<void()> ended)
    : loop_(loop),
      options_(std::move(options)),
      service_(service),
      ended_(std::move(ended)),
      id_(first.hello().session),
      name_(first.hello().session_name),
      private_data_(first.hello().private_data),
      peer_(first.peer()),
      advance_(loop, [this] { advance(); }),
      tick_(loop, [this] { tick(); }) {}

template <class Call>
int ServerSession::call_service(Call call) {
  int code = EIO;
  std::string text;
  try {
    return call();
  } catch (const Error& error) {
    if (error.code() != 0) code = error.code();
    text = error.what();
  } catch (const std::exception& error) {
    text = error.what();
  } catch (...) {
    text = "an exception of unknown type";
  }
  log::error("session {}: the service failed: {}", name_, text);
  return code;
}

// Paths.

bool ServerSession::admit(const Arrival& arrival) {
  if (stage_ == Stage::ended) return false;
  const bool is_first = stage_ == Stage::starting;
  std::optional<Refusal> refusal = Refusal{RefusalCode::out_of_resources, "the service failed"};
  if (is_first) handle_.emplace(shared_from_this());
  call_service([&] {
    refusal = is_first ? start() : objection_to(arrival);
    return 0;
  });
  if (!refusal && !is_open()) refusal = Refusal{RefusalCode::not_allowed, "the session was closed"};
  if (!refusal) {
    add_path(arrival);
    return true;
  }
  arrival.reject(loop_, *refusal, options_->peer_log_level);
  if (is_first && slots_.empty()) end();  // The service never took it.
  return true;
}

std::optional<Refusal> ServerSession::start() {
  stage_ = Stage::open;  // So that the service may close it.
  if (auto refusal = service_.connected(*handle_)) return refusal;
  instance_ = loop_.random_uuid();
  slots_.resize(options_->limits.queue_depth);
  tick();
  return std::nullopt;
}

std::optional<Refusal> ServerSession::objection_to(const Arrival& arrival) {
  const Peer peer = arrival.peer();
  if (peer.identity != peer_.identity || peer.is_farblk != peer_.is_farblk) {
    return Refusal{RefusalCode::not_allowed, "the session belongs to another client",
                   "all its paths must use the same TLS identity, or none"};
  }
  // A new session under this id would tell the client that all of the old one's I/O has ended.
  if (!is_open()) return Refusal{RefusalCode::path_in_use, "the session is still ending"};
  if (auto refusal = service_.path_joining(*handle_, peer)) return refusal;

  const Incarnation& incarnation = arrival.hello().incarnation;
  std::size_t others = 0;
  for (const auto& path : paths_) {
    if (path->incarnation().path != incarnation.path) {
      ++others;
    } else if (!peer.is_farblk) {
      // A kernel client does not fence: it counts on being refused until the path has drained.
      path->close();
      return Refusal{RefusalCode::path_in_use, "its earlier connection is still ending"};
    } else if (!path->incarnation().is_older_than(incarnation)) {
      return Refusal{RefusalCode::path_in_use, "a later connection has replaced it"};
    } else {
      others += path->stats().in_flight != 0 ? 1 : 0;  // It will linger, with its slots.
    }
  }
  if (others < options_->max_paths_per_session) return std::nullopt;
  return Refusal{RefusalCode::out_of_resources, "the session has too many paths",
                 fmt::format("the limit is {}", options_->max_paths_per_session)};
}

void ServerSession::add_path(const Arrival& arrival) {
  const Hello& hello = arrival.hello();
  const Welcome welcome{.features = hello.features & kFeatureChecksum,
                        .limits = options_->limits,
                        .instance = instance_,
                        .hostname = local_hostname(),
                        .private_data = reply_private_data};
  PathInfo info{.id = ++last_path_id_,
                .uri = arrival.listener.to_string(),
                .link = arrival.listener.scheme,
                .peer = arrival.peer()};
  for (const auto& [path, count] : checksum_errors_) {
    if (path == hello.incarnation.path) info.stats.checksum_errors = count;
  }
  const Uuid path_id = hello.incarnation.path;
  paths_.push_back(
      std::make_unique<ServerPath>(*this, std::move(info), *arrival.connection, welcome));
  // Only now, or the session would end with its last path.
  for (const auto& path : std::span(paths_).first(paths_.size() - 1)) {
    if (path->incarnation().path == path_id) path->close();
  }
}

void ServerSession::on_path_closed(ServerPath& path) {
  List<RequestState> parked;
  parked.splice(parked_);
  while (RequestState* request = parked.pop_front()) {
    const bool is_dropped = request->path == &path;
    if (is_dropped) path.respond(request->request, ECONNRESET);
    (is_dropped ? spare_ : parked_).push_back(*request);
  }
  if (const std::uint64_t count = path.stats().checksum_errors; count != 0) {
    std::erase_if(checksum_errors_,
                  [&](auto& entry) { return entry.first == path.incarnation().path; });
    if (checksum_errors_.size() < options_->max_paths_per_session) {
      checksum_errors_.emplace_back(path.incarnation().path, count);
    }
  }
  if (is_open() && std::ranges::none_of(paths_, &ServerPath::is_open)) stage_ = Stage::closing;
  has_untold_closing_ = true;
  advance_.schedule();
}

void ServerSession::fence(const Incarnation& incarnation, ServerPath& asker) {
  const auto path = std::ranges::find(paths_, incarnation, &ServerPath::incarnation);
  if (path == paths_.end()) {
    asker.link().send_control(encode_fence(ControlType::fenced, incarnation));
    return;
  }
  (*path)->fence_requested = true;
  (*path)->fail("the client has given it up");
  advance_.schedule();
}

void ServerSession::remove_drained_paths() {
  std::vector<Incarnation> fenced;
  std::erase_if(paths_, [&](const auto& path) {
    if (path->is_drained() && path->fence_requested) fenced.push_back(path->incarnation());
    return path->is_drained();
  });
  for (const Incarnation& incarnation : fenced) {
    for (const auto& path : paths_) {
      path->link().send_control(encode_fence(ControlType::fenced, incarnation));
    }
  }
}

ServerPath* ServerSession::find_path(std::uint32_t id) const {
  const auto path = std::ranges::find(paths_, id, &ServerPath::id);
  return path == paths_.end() ? nullptr : path->get();
}

std::vector<PathInfo> ServerSession::path_infos() const {
  std::vector<PathInfo> infos;
  for (const auto& path : paths_) {
    if (path->is_open()) infos.push_back(path->info());
  }
  return infos;
}

void ServerSession::tick() {
  tick_.start(Duration(options_->path_timeout) / kServerTicksPerTimeout);
  for (const auto& path : paths_) path->tick();
}

// Requests and messages.

void ServerSession::on_request(ServerPath& path, const LinkRequest& request) {
  RequestState* spare = spare_.pop_front();
  RequestState& fresh = spare != nullptr ? *spare : borrow_request_state();
  fresh.loop = &loop_;
  fresh.path = &path;
  fresh.header.assign(request.header.begin(), request.header.end());
  fresh.request = request;
  fresh.request.header = fresh.header;
  // A kernel client retries in the same slot without a fence, which proves that it has given up
  // the path of the original, and of any earlier retry.
  constexpr std::string_view kWhy = "the client has moved its requests to another path";
  for (const RequestState& earlier : parked_) {
    if (earlier.request.slot != request.slot) continue;
    earlier.path->fail(kWhy);
    break;
  }
  if (slots_[request.slot] == nullptr) {
    serve(fresh);
    return;
  }
  slots_[request.slot]->path->fail(kWhy);
  parked_.push_back(fresh);
}

void ServerSession::serve(RequestState& request) {
  slots_[request.request.slot] = &request;
  request.served_use = request.use.load(std::memory_order_relaxed);
  const Request handle(&request, request.served_use);
  const bool is_write = request.request.direction == Direction::write;
  const int error = call_service([&] {
    return is_write ? service_.data_received(*handle_, handle)
                    : service_.write_requested(*handle_, handle);
  });
  if (error != 0) resp_rdma(handle, error);
}

void ServerSession::complete(RequestState& request, int status, MappedBytes* mapped) {
  ServerPath& path = *request.path;
  path.respond(request.request, status, mapped);
  slots_[request.request.slot] = nullptr;
  spare_.push_front(request);
  if (!path.is_open()) advance_.schedule();
}

int ServerSession::send(std::span<const ConstBytes> parts) {
  const auto message = encode_message(parts);
  if (!message) return EMSGSIZE;
  const auto path = std::ranges::find_if(paths_, &ServerPath::is_open);
  if (path == paths_.end()) return ENOTCONN;
  if (!peer_.is_farblk) return EOPNOTSUPP;
  return (*path)->link().send_control(*message) ? 0 : ENOBUFS;
}

void ServerSession::on_message(ConstBytes message) {
  call_service([&] {
    service_.message_received(*handle_, message);
    return 0;
  });
}

// Teardown: close the paths, tell the service, wait for its requests, free the slots, tell it
// again.

void ServerSession::close() {
  if (stage_ == Stage::starting) end();
  if (!is_open()) return;
  stage_ = Stage::closing;
  for (const auto& path : paths_) path->close();
  advance_.schedule();
}

void ServerSession::advance() {
  if (std::exchange(has_untold_closing_, false) && path_closed_handler) {
    call_service([&] {
      path_closed_handler();
      return 0;
    });
  }
  for (auto next = parked_.begin(); next != parked_.end();) {
    RequestState& request = *next;
    if (slots_[request.request.slot] != nullptr) {
      ++next;
      continue;
    }
    request.unlink();
    serve(request);
    next = parked_.begin();  // The service may have closed a path.
  }
  if (stage_ == Stage::closing) {
    stage_ = Stage::draining;
    call_service([&] {
      service_.disconnecting(*handle_);
      return 0;
    });
  }
  remove_drained_paths();
  if (stage_ != Stage::draining || !paths_.empty()) return;
  call_service([&] {
    service_.disconnected(*handle_);
    return 0;
  });
  end();
}

void ServerSession::abort() {
  close();
  if (stage_ != Stage::ended) advance();
  if (stage_ == Stage::ended) return;
  for (RequestState* request : slots_) {
    if (request == nullptr) continue;
    request->path->respond(request->request, ECONNRESET);
    request->path = nullptr;
    // If another thread has just ended it, the completion that it posted returns the state.
    if (request->end(request->served_use)) return_request_state(*request);
  }
  advance();
}

void ServerSession::end() {
  stage_ = Stage::ended;
  tick_.cancel();
  advance_.cancel();
  path_closed_handler = nullptr;
  state.reset();
  slots_ = {};
  while (RequestState* request = spare_.pop_front()) return_request_state(*request);
  loop_.dispose(shared_from_this());
  handle_.reset();
  std::exchange(ended_, nullptr)();
}

}  // namespace farblk
