#include "transport/client_session.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"
#include "protocol/control.h"
#include "transport/checksum.h"
#include "transport/path_info.h"

namespace farblk {
namespace {

constexpr int kTicksPerDoze = 10;  // How much more slowly an idle session ticks.

std::string default_session_name(EventLoop& loop) {
  std::string host = local_hostname();
  std::ranges::replace_if(host, [](char c) { return c == '.' || c == '/'; }, '-');
  const Uuid random = loop.random_uuid();
  return host + "-" + to_hex(std::span(random).first(8));
}

ClientOptions completed(ClientOptions options, EventLoop& loop) {
  const auto require = [](bool holds, std::string_view why) {
    if (!holds) throw Error(EINVAL, "cannot open a session", why);
  };
  if (options.session_name.empty()) options.session_name = default_session_name(loop);
  if (options.network == nullptr) options.network = &real_network();
  require(!options.service.empty() && options.service.size() <= kMaxNameSize,
          "the service needs a name of 1 to 254 bytes");
  require(!options.paths.empty(), "it needs at least one path");
  require(is_valid_session_name(options.session_name),
          "its name must have at most 254 bytes, and no '/' or '.'");
  require(options.private_data.size() <= kMaxPrivateDataSize, "its private data is over 512 bytes");
  constexpr std::chrono::hours kLongest{24};
  for (const auto time : {options.path_timeout, options.connect_timeout, options.reconnect_delay}) {
    require(time.count() > 0 && time <= kLongest, "its timings must be from 1 ms to a day");
  }
  require(options.outage_limit.count() >= 0, "its outage limit is negative");
  return options;
}

}  // namespace

ClientSession::ClientSession(EventLoop& loop, ClientOptions options, ClientEvents events)
    : loop_(loop),
      options_(completed(std::move(options), loop)),
      events_(std::move(events)),
      id_(loop.random_uuid()),
      outage_(loop, [this] { on_outage_expired(); }),
      tick_(loop, [this] { tick(); }),
      deliver_notices_(loop, [this] { deliver_notices(); }),
      announce_slot_(loop, [this] {
        if (!silenced_ && events_.slot_available) events_.slot_available();
      }) {
  chooser_.policy = options_.policy;
  for (const std::string& uri : options_.paths) add_path(uri);
  start_outage();
}

void ClientSession::close() {
  if (std::exchange(closed_, true)) return;
  announced_ = false;
  for (const auto& path : paths_) path->stop("the session was closed");
  fail_all(ESHUTDOWN);
  fences_.drop_probes();
  outage_.cancel();
  tick_.cancel();
}

// Slots and requests.

std::optional<Slot> ClientSession::take_slot() {
  if (!announced_ || free_slots_.empty()) {
    slot_wanted_ = true;
    return std::nullopt;
  }
  const std::uint32_t index = free_slots_.back();
  free_slots_.pop_back();
  slots_[index].stage = SlotState::Stage::held;
  slots_[index].use = ++last_use_;
  return Slot{.index = index, .use = last_use_};
}

ClientSession::SlotState* ClientSession::held_slot(Slot slot) {
  if (slot.index >= slots_.size()) return nullptr;
  SlotState& state = slots_[slot.index];
  return state.stage == SlotState::Stage::held && state.use == slot.use ? &state : nullptr;
}

void ClientSession::release_slot(Slot slot) {
  if (SlotState* state = held_slot(slot)) free_slot(*state);
}

void ClientSession::free_slot(SlotState& slot) {
  slot.stage = SlotState::Stage::free;
  slot.path = nullptr;
  slot.fence = nullptr;
  slot.consume = nullptr;
  free_slots_.push_back(static_cast<std::uint32_t>(&slot - slots_.data()));
  if (announced_ && std::exchange(slot_wanted_, false)) announce_slot_.schedule();
}

int ClientSession::submit(Slot slot, Direction direction, ConstBytes header, Bytes data,
                          Completion done, Consumer consume) {
  if (closed_) return ESHUTDOWN;
  SlotState* state = held_slot(slot);
  if (state == nullptr) return slot.use != 0 && slot.use <= last_lost_use_ ? ECONNRESET : EINVAL;

  const auto holds_data = [&](const auto& region) { return contains(region->bytes(), data); };
  int error = 0;
  if (!done) {
    error = EINVAL;
  } else if (header.size() > kMaxHeaderSize || data.size() > server_.limits.max_io_size) {
    error = EMSGSIZE;
  } else if (!data.empty() && std::ranges::none_of(memory_, holds_data)) {
    error = EFAULT;
  } else if (outage_expired_) {
    error = ETIMEDOUT;
  }
  if (error != 0) {
    free_slot(*state);
    return error;
  }

  state->stage = SlotState::Stage::submitted;
  state->first_stranded.reset();
  state->is_overdue = false;
  state->done = std::move(done);
  state->consume = std::move(consume);
  state->header.assign(header.begin(), header.end());
  state->request = {.slot = slot.index,
                    .direction = direction,
                    .header = state->header,
                    .data = data,
                    .may_land_elsewhere = static_cast<bool>(state->consume)};
  if (options_.checksum) state->request.checksum = request_checksum(state->request);
  if (!dispatch(*state)) waiting_.push_back(*state);
  if (dozing_) tick_soon();
  return 0;
}

bool ClientSession::dispatch(SlotState& slot) {
  if (fences_.has_abandoned()) return false;
  slot.path = choose_path();
  if (slot.path == nullptr) return false;
  slot.unlink();
  count_request(slot.path->stats(), slot.request);
  if (slot.first_stranded) ++slot.path->stats().failovers;
  slot.path->link()->submit(slot.request);
  return true;
}

void ClientSession::dispatch_waiting() {
  while (!waiting_.empty() && dispatch(waiting_.front())) {
  }
}

void ClientSession::on_response(ClientPath& path, const LinkResponse& response) {
  SlotState& slot = slots_[response.slot];
  LinkRequest landed = slot.request;
  if (!response.elsewhere.empty()) landed.data = response.elsewhere;
  if (options_.checksum && response.checksum != response_checksum(landed, response.status)) {
    path.fail_checksum();
    return;
  }
  --path.stats().in_flight;
  if (slot.consume && response.status == 0) slot.consume(landed.data);
  const Completion done = std::move(slot.done);
  free_slot(slot);
  done(response.status);
}

void ClientSession::fail(SlotState& slot, int error) {
  slot.unlink();
  notify([done = std::move(slot.done), error] { done(error); });
  free_slot(slot);
}

void ClientSession::expire(Slot slot) {
  if (slot.index >= slots_.size()) return;
  SlotState& state = slots_[slot.index];
  if (state.stage != SlotState::Stage::submitted || state.use != slot.use) return;
  state.is_overdue = true;
  if (state.path == nullptr) time_out(state);
}

void ClientSession::time_out(SlotState& slot) {
  if (slot.fence != nullptr && slot.fence->stop) return;  // time_out_overdue() comes back to it.
  // The server may still carry it out, so nothing new is sent until the fence says otherwise.
  if (slot.fence != nullptr) slot.fence->abandoned = true;
  fail(slot, ETIMEDOUT);
}

// Only while nothing is in flight on a link.
void ClientSession::fail_all(int error) {
  fences_.abandon_all([&] {
    for (SlotState& slot : slots_) {
      if (slot.stage == SlotState::Stage::submitted) fail(slot, error);
    }
  });
}

void ClientSession::time_out_overdue(const Fence& fence) {
  for (SlotState& slot : slots_) {
    if (slot.fence == &fence && slot.is_overdue) time_out(slot);
  }
}

void ClientSession::send_again(List<Strandable>& requests) {
  while (Strandable* request = requests.pop_front()) {
    request->fence = nullptr;
    waiting_.push_back(static_cast<SlotState&>(*request));
  }
  dispatch_waiting();
}

void ClientSession::send_on_every_path(ConstBytes control) {
  for (const auto& path : paths_) {
    if (path->is_up()) path->link()->send_control(control);
  }
}

// Messages.

int ClientSession::send(std::span<const ConstBytes> parts) {
  const auto message = encode_message(parts);
  if (!message) return EMSGSIZE;
  // Always the first path that is up, so that messages stay in order while it lasts.
  const auto path = std::ranges::find_if(paths_, &ClientPath::is_up);
  if (path == paths_.end() || !announced_) return ENOTCONN;
  if (!peer_.is_farblk) return EOPNOTSUPP;
  return (*path)->link()->send_control(*message) ? 0 : ENOBUFS;
}

void ClientSession::on_control(ClientPath& path, ConstBytes bytes) {
  const auto control = decode_control(bytes);
  if (!control) {
    path.fail_checksum();
  } else if (control->type == ControlType::fenced) {
    fences_.confirm(control->incarnation);
  } else if (control->type == ControlType::message && events_.message) {
    notify(
        [this, copy = std::string(text_of(control->message))] { events_.message(bytes_of(copy)); });
  }
}

// Paths.

std::uint32_t ClientSession::add_path(const std::string& uri) {
  if (closed_) throw Error(ESHUTDOWN, "cannot add a path", "the session is closed");
  auto path = std::make_unique<ClientPath>(*this, ++last_path_id_, uri);
  if (!paths_.empty() && (path->uri().scheme == "tls") != (paths_[0]->uri().scheme == "tls")) {
    throw Error(EINVAL, "cannot add the path " + uri,
                "one session cannot mix tls:// with paths that are not encrypted",
                "use tls:// for all of them or for none");
  }
  path->start();
  paths_.push_back(std::move(path));
  return last_path_id_;
}

ClientPath& ClientSession::path(std::uint32_t id) {
  if (closed_) throw Error(ESHUTDOWN, "cannot change a path", "the session is closed");
  const auto found = std::ranges::find(paths_, id, &ClientPath::id);
  if (found == paths_.end()) throw Error(ENOENT, "cannot change a path", "no path has that id");
  return **found;
}

void ClientSession::remove_path(std::uint32_t id) {
  path(id).stop("it was removed");
  const auto found = std::ranges::find(paths_, id, &ClientPath::id);
  loop_.dispose(std::move(*found));
  paths_.erase(found);
}

// The servers get their turns in the order of the paths, so that two bad ones cannot starve a
// third.
bool ClientSession::try_another_server() {
  const auto current = std::ranges::find_if(paths_, &ClientPath::is_up);
  auto next = std::ranges::find_if(current, paths_.end(), &ClientPath::leads_elsewhere);
  if (next == paths_.end()) next = std::ranges::find_if(paths_, &ClientPath::leads_elsewhere);
  if (current == paths_.end() || next == paths_.end()) return false;
  for (const auto& path : paths_)
    path->retry_after(path == *next ? Duration::zero() : options_.reconnect_delay);
  return true;
}

std::vector<PathInfo> ClientSession::path_infos() const {
  std::vector<PathInfo> infos;
  infos.reserve(paths_.size());
  for (const auto& path : paths_) infos.push_back(path->info());
  return infos;
}

DialParameters ClientSession::dial_parameters(const Incarnation& incarnation,
                                              std::size_t first_address) const {
  const Hello hello{.features = options_.checksum ? kFeatureChecksum : 0,
                    .session = id_,
                    .incarnation = incarnation,
                    .owner = options_.owner,
                    .session_name = name(),
                    .service = options_.service,
                    .hostname = local_hostname(),
                    .private_data = options_.private_data};
  return {.hello = hello,
          .tls = options_.tls,
          .first_address = first_address,
          .connect_timeout = options_.connect_timeout,
          .path_timeout = options_.path_timeout};
}

std::optional<Refusal> ClientSession::objection_to(const Welcome& welcome) const {
  if (welcome.version == 0 && options_.service != kBlockService) {
    return Refusal{RefusalCode::unknown_service,
                   "the server is a Linux kernel, which serves disks only"};
  }
  if (options_.checksum && (welcome.features & kFeatureChecksum) == 0) {
    return Refusal{RefusalCode::version_mismatch, "the server has no checksums",
                   "connect without them, or to farblkd"};
  }
  if (is_connected() &&
      (welcome.instance != server_.instance || welcome.limits != server_.limits)) {
    return Refusal{RefusalCode::unknown_session, "this path leads to another server than the rest",
                   "or the server has just restarted"};
  }
  return std::nullopt;
}

void ClientSession::on_path_up(ClientPath& path, const Welcome& welcome) {
  outage_.cancel();
  outage_expired_ = false;
  // A kernel does not say whether it kept the session, so assume that it did not.
  const bool is_kernel = welcome.version == 0;
  if (++paths_up_ == 1 &&
      (is_kernel || server_sessions_ == 0 || welcome.instance != server_.instance ||
       welcome.limits != server_.limits)) {
    adopt_server(welcome, path.peer());
  }
  fences_.on_path_up(path.incarnation());
  if (is_kernel) on_accepted_by_kernel(path);
  fences_.pursue_all();
  dispatch_waiting();
  path.tick(false);  // Measures its latency.
  if (dozing_) tick_soon();
}

void ClientSession::adopt_server(const Welcome& welcome, const Peer& peer) {
  announced_ = false;
  if (server_sessions_ != 0) {
    notify(&ClientEvents::session_lost);
    fail_all(ECONNRESET);
  }
  fences_.switch_to(welcome.instance);
  last_lost_use_ = last_use_;
  slots_ = std::vector<SlotState>(welcome.limits.queue_depth);
  free_slots_.clear();
  for (std::uint32_t index = welcome.limits.queue_depth; index-- > 0;) free_slots_.push_back(index);
  server_ = welcome;
  peer_ = peer;
  notify([this, number = ++server_sessions_] {
    announced_ = !closed_ && number == server_sessions_;
    if (announced_ && std::exchange(slot_wanted_, false)) announce_slot_.schedule();
    if (!closed_ && events_.connected) events_.connected();
  });
}

void ClientSession::on_path_down(ClientPath& path, ClientLink& closed) {
  if (--paths_up_ == 0) start_outage();
  if (std::exchange(path.stats().in_flight, 0) == 0) return;
  Fence& fence = fences_.add(path.incarnation(), closed);
  for (SlotState& slot : slots_) {
    if (slot.path != &path) continue;
    slot.path = nullptr;
    if (!slot.first_stranded) slot.first_stranded = loop_.now();
    slot.fence = &fence;
    fence.stranded.push_back(slot);
    // Paths that connect and then fail under a request, as with a wrong MTU, are an outage too.
    if (loop_.has_passed(options_.outage_limit, *slot.first_stranded)) slot.is_overdue = true;
    if (slot.is_overdue && !closed_) time_out(slot);
  }
  if (!closed_) fences_.pursue(fence);
}

// Time.

void ClientSession::start_outage() {
  constexpr std::chrono::years kAsGoodAsForever{100};
  if (options_.outage_limit < kAsGoodAsForever) outage_.start(options_.outage_limit);
}

void ClientSession::on_outage_expired() {
  outage_expired_ = true;
  if (server_sessions_ != 0) {
    log::error("session {}: no path has been up for {} s, so requests fail until one is", name(),
               std::chrono::duration<double>(options_.outage_limit).count());
  }
  fail_all(ETIMEDOUT);
  notify(&ClientEvents::outage_expired);
}

void ClientSession::tick_soon() {
  dozing_ = false;
  tick_.start(tick_period());
}

void ClientSession::tick() {
  free_retired_memory();
  const bool was_dozing = dozing_;
  const bool is_idle = std::exchange(use_at_last_tick_, last_use_) == last_use_ &&
                       free_slots_.size() == slots_.size() && fences_.empty();
  dozing_ = is_idle && !was_dozing && std::ranges::none_of(paths_, &ClientPath::awaits_heartbeat);
  tick_.start(dozing_ ? tick_period() * kTicksPerDoze : tick_period());
  if (dozing_) return;
  for (const auto& path : paths_) path->tick(paths_up_ == 1);
  fences_.pursue_all();
}

// Memory.

void ClientSession::add_memory(const std::shared_ptr<const Region>& region) {
  memory_.push_back(region);
  for (const auto& path : paths_) {
    if (path->link() != nullptr) path->link()->add_memory(region);
  }
}

void ClientSession::retire_memory(std::shared_ptr<const Region> region) {
  retired_memory_.push_back(std::move(region));
  free_retired_memory();
}

void ClientSession::free_retired_memory() {
  std::erase_if(retired_memory_, [&](const auto& region) {
    const Bytes memory = region->bytes();
    for (const SlotState& slot : slots_) {
      if (slot.stage == SlotState::Stage::submitted && contains(memory, slot.request.data))
        return false;
    }
    std::erase(memory_, region);
    for (const auto& path : paths_) {
      if (path->link() != nullptr) path->link()->remove_memory(memory);
    }
    return true;
  });
}

std::uint32_t ClientSession::key_of(Bytes memory) const {
  for (const auto& path : paths_) {
    const std::uint32_t key = path->is_up() ? path->link()->key_of(memory) : 0;
    if (key != 0) return key;
  }
  return 0;
}

// The application's callbacks.

void ClientSession::report(PathEvent event) {
  if (events_.path) notify([this, event = std::move(event)] { events_.path(event); });
}

void ClientSession::notify(std::function<void()> call) {
  notices_.push_back(std::move(call));
  deliver_notices_.schedule();
}

void ClientSession::notify(std::function<void()> ClientEvents::* event) {
  if (events_.*event) notify(events_.*event);
}

void ClientSession::deliver_notices() {
  for (const auto& call : std::exchange(notices_, {})) {
    if (!silenced_) call();
  }
}

}  // namespace farblk
