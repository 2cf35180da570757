#include "client/remote/uplink.h"

#include <algorithm>
#include <cctype>
#include <utility>

#include "core/log.h"
#include "core/net/tls_credentials.h"
#include "core/net/uri.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

Error failure_of(const PathEvent& event) {
  const std::string uri = printable(event.path.uri);
  const std::string reason = printable(event.path.last_error);
  // The transport's own sentence often names the path already.
  const std::size_t colon = reason.find(": ");
  if (reason.starts_with("cannot ") && colon != std::string::npos) {
    return {event.error, reason.substr(0, colon), reason.substr(colon + 2)};
  }
  return {event.error, "cannot connect to " + uri, reason};
}

}  // namespace

Uplink::Uplink(EventLoop& loop, ClientOptions options, std::size_t arena_size)
    : tls_(options.tls),
      key_reader_(loop, 1),
      tell_watchers_(loop, [this] { tell_watchers(); }),
      client_(
          loop, std::move(options), [this](const PathEvent& event) { on_path(event); },
          arena_size) {}

Uplink::~Uplink() {
  for (const auto& [id, state] : paths_) cancel_wait(id);
}

std::optional<Error> Uplink::unreachable(std::string_view action) {
  int code = ENXIO;
  std::string reasons;
  for (const PathInfo& path : session().paths()) {
    const auto& failure = paths_[path.id].failure;
    if (path.connected || !failure) return std::nullopt;
    code = failure->code();
    reasons.append(reasons.empty() ? "" : ". ").append(failure->what());
  }
  return Error(code, action, reasons.empty() ? "the session has no path" : reasons);
}

void Uplink::add_path(const std::string& uri, Done done) {
  if (Uri::parse(uri).scheme != "tls") return add_path_now(uri, std::move(done));
  key_reader_.fetch(
      [files = TlsOptions{tls_.psk_file, tls_.certificate_dir}] {
        return load_credentials(files, TlsCredentials::Role::client);
      },
      [this, uri, done](std::shared_ptr<const TlsCredentials> keys, const Error* error) {
        if (error != nullptr) return done(error);
        tls_.loaded = std::move(keys);
        session().set_tls(tls_);
        try {
          add_path_now(uri, done);
        } catch (const Error& refused) {
          done(&refused);
        }
      });
}

void Uplink::add_path_now(const std::string& uri, Done done) {
  const std::uint32_t id = session().add_path(uri);
  paths_[id].waiting = [this, id, done = std::move(done)](const Error* error) {
    if (error != nullptr && error->code() != ECANCELED) remove_path(id);
    done(error);
  };
}

void Uplink::reconnect_path(std::uint32_t id, Done done) {
  if (paths_[id].waiting) throw Error(EBUSY, "cannot reconnect the path", "it is connecting now");
  session().reconnect_path(id);
  paths_[id].is_held_down = paths_[id].is_refused = false;
  paths_[id].waiting = [done = std::move(done)](const Error* error) {
    if (error == nullptr) return done(nullptr);
    const Error failure(ENOTCONN, "cannot reconnect", error->what());
    done(&failure);
  };
}

void Uplink::disconnect_path(std::uint32_t id) {
  session().disconnect_path(id);
  paths_[id].is_held_down = true;
  paths_[id].is_refused = false;
  paths_[id].times_elsewhere = 0;
  tell_watchers_.schedule();
  paths_[id].failure = Error(ENOTCONN, "a path", "it was disconnected on request");
  cancel_wait(id);
}

void Uplink::remove_path(std::uint32_t id) {
  session().remove_path(id);
  cancel_wait(id);
  paths_.erase(id);
  tell_watchers_.schedule();
}

void Uplink::refuse_path(std::uint32_t id, const Error& why) {
  disconnect_path(id);
  paths_[id].is_refused = true;
  paths_[id].failure = why;
  if (logging_) log::error("session {}: {}", session().session_name(), why.what());
  paths_[id].logged = why.what();
}

void Uplink::admit_path(std::uint32_t id) {
  if (refusal_of(id) == nullptr) return;
  paths_[id].is_held_down = paths_[id].is_refused = false;
  tell_watchers_.schedule();
  try {
    session().reconnect_path(id);
  } catch (const Error& error) {
    log::debug("{}", error.what());  // The session has been closed.
  }
}

const Uplink::PathState* Uplink::state_of(std::uint32_t id) const {
  const auto found = paths_.find(id);
  return found != paths_.end() ? &found->second : nullptr;
}

const Error* Uplink::refusal_of(std::uint32_t id) const {
  const PathState* state = state_of(id);
  return state != nullptr && state->is_refused && state->failure ? &*state->failure : nullptr;
}

bool Uplink::is_spare(std::uint32_t id) const {
  const PathState* state = state_of(id);
  return state != nullptr && state->times_elsewhere > 1;
}

bool Uplink::has_failed(std::uint32_t id) const {
  const PathState* state = state_of(id);
  return state != nullptr && state->failure;
}

void Uplink::set_policy(Policy policy) {
  session().set_policy(policy);
  tell_watchers_.schedule();
}

std::vector<std::string> Uplink::wanted_paths() {
  std::vector<std::string> uris;
  for (const PathInfo& path : session().paths()) {
    if (!paths_[path.id].is_held_down) uris.push_back(path.uri);
  }
  return uris;
}

void Uplink::cancel_wait(std::uint32_t id) {
  const Error closed(ECANCELED, "cannot connect the path", "it was closed meanwhile");
  if (const Done done = std::exchange(paths_[id].waiting, {})) done(&closed);
}

void Uplink::on_path(const PathEvent& event) {
  using enum PathEvent::Kind;
  if (event.kind == resolved) return;
  PathState& state = paths_[event.path.id];
  if (event.kind == connected && !std::exchange(state.was_up, true) && logging_) {
    log_first_success(event.path);
  }
  // A server that still holds the path's last connection will soon let it in.
  const bool passing = event.refusal && (event.refusal->code == RefusalCode::path_in_use ||
                                         event.refusal->code == RefusalCode::unknown_session);
  const bool leads_elsewhere = event.refusal &&
                               event.refusal->code == RefusalCode::unknown_session &&
                               session().is_connected() && !state.is_held_down;
  state.times_elsewhere = leads_elsewhere ? std::min(state.times_elsewhere, 1) + 1 : 0;
  if (is_spare(event.path.id)) {
    state.failure.reset();
    if (const Done done = std::exchange(state.waiting, {})) done(nullptr);
  } else if (event.kind != disconnected && !passing && !state.is_refused) {
    const auto failure = event.kind == connected ? std::nullopt : std::optional(failure_of(event));
    state.failure = failure;
    log_first_failure(state);
    if (const Done done = std::exchange(state.waiting, {})) done(failure ? &*failure : nullptr);
  }
  tell_watchers();
}

void Uplink::tell_watchers() {
  List<Watcher> due;
  due.splice(watchers_);
  while (Watcher* watcher = due.pop_front()) {
    watchers_.push_back(*watcher);
    watcher->changed();
  }
}

void Uplink::start_logging() {
  if (std::exchange(logging_, true)) return;
  for (const PathInfo& path : session().paths()) {
    if (paths_[path.id].was_up) log_first_success(path);
  }
  for (auto& [id, state] : paths_) log_first_failure(state);
}

void Uplink::log_first_success(const PathInfo& path) {
  log::info("session {}: path {} is up", session().session_name(), path.uri);
}

void Uplink::log_first_failure(PathState& state) {
  if (!logging_ || state.was_up || !state.failure || state.waiting) return;
  const std::string reason = state.failure->what();
  if (std::exchange(state.logged, reason) == reason) return;
  log::warning("session {}: {} (still trying)", session().session_name(), reason);
}

std::string default_session_name(std::string_view purpose, const Uuid& owner) {
  const std::string host = local_hostname();
  std::string name = fmt::format("{}-{}-{}", host.substr(0, host.find('.')), purpose.substr(0, 64),
                                 to_hex(ConstBytes(owner).first(8)));
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '-'; }, '_');
  return name;
}

}  // namespace farblk
