#include "client/remote/remote_disk.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr Duration kShortestReopenPause = std::chrono::milliseconds(100);
constexpr Duration kLongestReopenPause = std::chrono::seconds(1);
// A disk in use waits as in any outage. Whoever maps a new one would sooner hear the reason.
constexpr std::chrono::seconds kPatienceAtFirst{2};

std::string_view fix_for_first_open(int error) {
  if (error == ENOENT) return "'farblk list' shows a farblk server's exports";
  if (error == EBUSY) return "unmap it there first, or map it with --read-only or --migration";
  return {};
}

// Another disk or another writer; or an answer so wrong that it cannot be about our disk.
bool is_evidence_of_danger(int open_error) {
  return open_error == ESTALE || open_error == EBUSY || open_error == EPROTO;
}

}  // namespace

RemoteDisk::RemoteDisk(BlockClient& client, RemoteDiskOptions options)
    : client_(client),
      options_(std::move(options)),
      geometry_{.size = evidence().size,
                .block_size = evidence().block_size,
                .preferred_block_size = std::max<std::uint32_t>(evidence().block_size, kPageSize),
                .read_only = !evidence().writable || options_.mode == AccessMode::read_only},
      account_(options_.queues, !evidence().clean),
      own_memory_(client.has_members() ? client.session().allocate(client.arena().capacity())
                                       : Buffer()),
      detour_memory_(options_.queues > 1 ? client.session().allocate(client.arena().capacity())
                                         : Buffer()),
      io_(client, *this, account_, 0,
          {.device_closed = [this] { handle(MappingEvent::device_closed); },
           .outage_expired = [this] { changed_.schedule(); }}),
      changed_(client.loop(),
               [this] {
                 if (options_.changed) options_.changed();
               }),
      pause_(client.loop(), [this] { on_connected(); }) {
  if (options_.export_name.size() > kMaxNameSize) {
    throw Error(ENAMETOOLONG, action(), "its name is over 254 bytes");
  }
  account_.set_disk_size(geometry_.size);
  client_.join(*this);
  on_connected();
}

std::string RemoteDisk::action() const {
  return fmt::format("cannot {} export '{}'", evidence().opened ? "go on with" : "open",
                     printable(options_.export_name));
}

Error RemoteDisk::danger(int code, std::string_view why) const {
  return {code, action(), why,
          "its I/O fails until you have checked the disk and run 'farblk resume'"};
}

// The state.

void RemoteDisk::handle(MappingEvent event, std::optional<Error> reason) {
  const auto next = next_state(state_, event);
  if (!next) return;
  state_ = *next;
  stay_ = std::make_shared<bool>();
  if (round_.number != 0) set_round({});
  size_queries_due_ = 0;
  pause_.cancel();
  changed_.schedule();
  if (state_ == MappingState::blocked && event == MappingEvent::session_lost) {
    reason = danger(ENOTCONN, "the connection was lost");
  }
  if (reason) {
    const bool is_news = !problem_ || std::string_view(problem_->what()) != reason->what();
    if (is_blocked()) log::error("{}", reason->what());
    if (is_waiting() && is_news && (evidence().opened || reason->code() == ENOMEDIUM))
      log::warning("{} (still trying)", reason->what());
    problem_ = std::move(reason);
  }
  enter_state(event);
}

void RemoteDisk::enter_state(MappingEvent event) {
  switch (state_) {
    case MappingState::waiting:
      io_.hold();
      if (event == MappingEvent::session_lost) return;
      if (!first_refusal_) first_refusal_ = client_.loop().now();
      return pause_.start(std::clamp((client_.loop().now() - *first_refusal_) / 4,
                                     kShortestReopenPause, kLongestReopenPause));
    case MappingState::opening:
    case MappingState::overriding:
      return ask_to_open();
    case MappingState::recording:
    case MappingState::recording_override:
      return record_evidence();
    case MappingState::inquiring:
      io_.hold();
      return query_size();
    case MappingState::open:
      problem_.reset();
      first_refusal_.reset();
      if (granted_.group != Uuid()) set_round({rounds_asked_for_, granted_.group});
      if (device_) io_.start(*device_, round_.number);
      if (std::exchange(has_unseen_news_, false)) query_size();
      return answer_resume(std::nullopt);
    case MappingState::blocked:
    case MappingState::rejected:
      close_device(false);  // The session may live on for other disks, and would hold this one.
      io_.refuse();
      if (!resumed_) return;
      // The override may have been stored before it failed, and a restart must not carry it out.
      return store(evidence(), [&loop = client_.loop(), done = std::exchange(resumed_, nullptr),
                                error = problem_](const Error*) {
        loop.post([done, error] { done(error ? &*error : nullptr); });
      });
    case MappingState::closed:
      io_.refuse();
      return answer_resume(Error(ESHUTDOWN, action(), "the mapping is closing"));
  }
}

void RemoteDisk::set_round(Round round) {
  round_ = round;
  account_.begin_round(round.number);
  for (const auto& changed : watchers_) changed();
}

void RemoteDisk::on_trouble(std::uint64_t round) {
  if (round == round_.number) handle(MappingEvent::device_closed);
}

void RemoteDisk::on_connected() {
  if (client_.has_session()) handle(MappingEvent::may_ask);
}

void RemoteDisk::on_session_lost() {
  device_.reset();
  handle(MappingEvent::session_lost);
}

void RemoteDisk::on_news() {
  io_.check_for_outage();
  changed_.schedule();
  if (state_ == MappingState::recording || state_ == MappingState::recording_override)
    has_unseen_news_ = true;
  // A notice may have been lost with a path, so we ask at each change.
  if (state_ == MappingState::open && client_.session().is_connected()) query_size();
}

// Opening.

void RemoteDisk::ask_to_open() {
  OpenRequest request{.mode = promised_mode_.value_or(options_.mode),
                      .name = options_.export_name,
                      .owner = evidence().owner,
                      .run = evidence().run,
                      .resumes = evidence().opened && state_ != MappingState::overriding,
                      .round = options_.queues > 1 ? ++rounds_asked_for_ : 0};
  request.expected = {.disk_id = evidence().disk_id,
                      .size = evidence().size,
                      .has_unflushed_writes = has_unflushed_writes(),
                      .cache_epoch = evidence().cache_epoch,
                      .was_writable = evidence().writable,
                      .generation = evidence().generation};
  const ServerDialect& dialect = client_.dialect();
  client_.call(request.name, dialect.open(request),
               [this, &client = client_, &dialect, request, stay = std::weak_ptr(stay_)](
                   int error, ConstBytes bytes) {
                 OpenAnswer answer = dialect.read_open_answer(request, error, bytes);
                 if (!stay.expired()) return on_open_answer(std::move(answer));
                 if (!answer.device || !client.has_session()) return;
                 client.call(request.name, dialect.close(answer.device->id, false),
                             [](int, ConstBytes) {});
               });
}

void RemoteDisk::on_open_answer(OpenAnswer answer) {
  if (answer.device) device_ = answer.device;
  if (answer.reply.error != 0) return on_open_failed(answer.reply);
  const Geometry& offered = answer.reply.geometry;
  if (!is_plausible(offered) || offered.block_size > client_.session().limits().max_io_size) {
    return on_open_failed(
        {.error = EPROTO, .reason = "the server describes it with impossible sizes"});
  }
  // Its users keep the sector size that they were told, so not even the operator can accept this.
  const std::uint32_t told = std::max(evidence().block_size, options_.smallest_request);
  if (evidence().opened && offered.block_size > told) {
    return handle(
        MappingEvent::danger,
        Error(ESTALE, action(),
              fmt::format(
                  "its sectors have grown from {} to {} bytes, so smaller requests would fail",
                  told, offered.block_size),
              "export it as before, or with sector-size=, and run 'farblk resume'; or unmap it and "
              "map "
              "it again"));
  }
  granted_ = std::move(answer.reply);
  if (options_.queues == 1) granted_.group = {};  // We have not asked for one.
  handle(MappingEvent::granted);
}

void RemoteDisk::on_open_failed(const OpenReply& refusal) {
  const int code = refusal.error == EAGAIN && refusal.is_unavailable ? ENOMEDIUM : refusal.error;
  const std::string why = printable(refusal.reason);
  if (state_ == MappingState::overriding || (evidence().opened && is_evidence_of_danger(code))) {
    return handle(MappingEvent::danger, danger(code, why));
  }
  const bool is_impatient =
      first_refusal_ && client_.loop().has_passed(kPatienceAtFirst, *first_refusal_);
  const bool may_pass = code == ENOMEDIUM || (code == EAGAIN && !is_impatient);
  if (evidence().opened || !client_.session().is_connected() || may_pass) {
    return handle(MappingEvent::put_off, Error(code, action(), why));
  }
  handle(MappingEvent::turned_down, Error(code, action(), why, fix_for_first_open(code)));
}

void RemoteDisk::record_evidence() {
  Evidence fresh = evidence();
  fresh.opened = true;
  fresh.disk_id = granted_.disk_id;
  fresh.size = granted_.geometry.size;
  fresh.block_size =
      std::max(granted_.geometry.block_size, evidence().opened ? fresh.block_size : 1);
  fresh.writable = !granted_.geometry.read_only && options_.mode != AccessMode::read_only;
  fresh.cache_epoch = granted_.cache_epoch;
  fresh.generation = granted_.generation;
  // Not clean from now on, so that a successor assumes the worst if we crash.
  fresh.clean = !fresh.writable && (is_blocked() || !has_unflushed_writes());
  store(fresh, [this, fresh, stay = std::weak_ptr(stay_)](const Error* error) {
    if (stay.expired()) return;
    if (error == nullptr) return adopt(fresh);
    handle(evidence().opened ? MappingEvent::put_off : MappingEvent::turned_down, *error);
  });
}

void RemoteDisk::adopt(const Evidence& fresh) {
  options_.evidence = fresh;
  account_.failures().forget_passing_ones();
  if (state_ == MappingState::recording_override) {
    account_.on_flushed(account_.answered_writes());
    account_.failures().clear();
  }
  geometry_ = granted_.geometry;
  geometry_.block_size = fresh.block_size;
  geometry_.preferred_block_size = std::max(geometry_.preferred_block_size, fresh.block_size);
  geometry_.read_only = !fresh.writable;
  account_.set_disk_size(geometry_.size);
  if (promised_mode_) {
    log::info("export {}: resumed", options_.export_name);
  } else if (geometry_.read_only && options_.mode != AccessMode::read_only) {
    log::warning("export {}: the server offers it read-only", options_.export_name);
  }
  promised_mode_ = geometry_.read_only ? AccessMode::read_only : options_.mode;
  handle(MappingEvent::recorded);
}

void RemoteDisk::store(const Evidence& fresh, const Done& done) {
  if (!options_.store_evidence) return done(nullptr);
  options_.store_evidence(fresh, [alive = std::weak_ptr(alive_), done](const Error* error) {
    if (!alive.expired()) done(error);
  });
}

void RemoteDisk::resume(Done done) {
  std::optional<Error> obstacle;
  if (state_ != MappingState::blocked) {
    obstacle.emplace(EALREADY, "nothing to resume",
                     is_blocked()   ? "the mapping is resuming already"
                     : is_waiting() ? "the mapping is waiting for its server"
                                    : "the mapping is not blocked");
  } else if (!client_.session().is_connected()) {
    obstacle.emplace(ENOTCONN, action(), "no path is up", "try again when the server is back");
  }
  if (obstacle) {
    client_.loop().post([done = std::move(done), error = *obstacle] { done(&error); });
    return;
  }
  resumed_ = std::move(done);
  handle(MappingEvent::overridden);
}

void RemoteDisk::answer_resume(const std::optional<Error>& error) {
  if (!resumed_) return;
  client_.loop().post(
      [done = std::exchange(resumed_, nullptr), error] { done(error ? &*error : nullptr); });
}

// The size. The same question tells why the server has closed a device.

void RemoteDisk::query_size() {
  auto question = device_ ? device_->dialect->query_size(device_->id) : std::nullopt;
  if (!question) {
    if (state_ == MappingState::inquiring) on_size(ENOTCONN, {});
    return;
  }
  if (size_queries_due_++ != 0) return;
  client_.call(options_.export_name, std::move(*question),
               [this, stay = std::weak_ptr(stay_)](int error, ConstBytes reply) {
                 if (stay.expired()) return;
                 const bool ask_again = std::exchange(size_queries_due_, 0) > 1;
                 on_size(error, reply);
                 if (ask_again && !stay.expired()) query_size();
               });
}

void RemoteDisk::on_size(int error, ConstBytes reply) {
  std::uint64_t size = 0;
  if (error == ENOENT) {
    device_.reset();
    handle(MappingEvent::withdrawn,
           Error(ENOENT, action(), "the server no longer offers it to this client"));
  } else if (state_ == MappingState::inquiring && granted_.group != Uuid() &&
             (error == 0 || error == ETIMEDOUT)) {
    handle(MappingEvent::round_ended);
  } else if (error == ENOTCONN || (state_ == MappingState::inquiring && error != ETIMEDOUT)) {
    // An operator has closed it or released its claim, or a later run has taken it over.
    device_.reset();
    handle(MappingEvent::danger, danger(ENOTCONN, "the server has closed it"));
  } else if (error != 0) {
    handle(MappingEvent::put_off);
  } else if (Decoder(reply)(size).ok() && size != geometry_.size) {
    resize(size);
  }
}

void RemoteDisk::resize(std::uint64_t size) {
  if (size < geometry_.size || !is_plausible({.size = size})) {
    close_device(true);
    return handle(
        MappingEvent::danger,
        danger(ESTALE, fmt::format("its size has gone from {} to {} bytes", geometry_.size, size)));
  }
  Evidence fresh = evidence();
  fresh.size = size;
  store(fresh, [this, size, stay = std::weak_ptr(stay_)](const Error* error) {
    if (stay.expired() || size <= geometry_.size) return;
    if (error != nullptr) {
      return log::error("export {}: keeping its old size: {}", options_.export_name, error->what());
    }
    log::info("export {}: it has grown to {} bytes", options_.export_name, size);
    geometry_.size = options_.evidence.size = size;
    account_.set_disk_size(size);
    changed_.schedule();
  });
}

// Closing.

void RemoteDisk::close_device(bool keep_claim, BlockClient::Reply done) {
  const auto device = std::exchange(device_, std::nullopt);
  if (!device) return;
  client_.call(options_.export_name, device->dialect->close(device->id, keep_claim),
               std::move(done));
}

void RemoteDisk::close(bool keep_claim, std::function<void(int)> done) {
  closing_.disk = this;
  closing_.keep_claim = keep_claim;
  closing_.closed = std::move(done);
  closing_.kind = IoKind::flush;
  closing_.done = [](Io& io) { static_cast<Closing&>(io).disk->store_last_evidence(io.error); };
  has_unflushed_writes() ? io_.submit(closing_) : store_last_evidence(0);
}

void RemoteDisk::store_last_evidence(int flush_error) {
  Evidence fresh = evidence();
  fresh.clean = !has_unflushed_writes();
  store(fresh, [this, flush_error](const Error* error) {
    if (error != nullptr) log::warning("{}", error->what());
    finish_closing(flush_error);
  });
}

void RemoteDisk::finish_closing(int flush_error) {
  // Posted, so that the caller may destroy the disk and the session from it.
  const auto report = [&loop = client_.loop(), done = std::move(closing_.closed), flush_error] {
    loop.post([done, flush_error] { done(flush_error); });
  };
  // In an outage nobody waits for the close, but a session that other disks keep will deliver it.
  const bool is_awaited = state_ == MappingState::open && client_.session().is_connected();
  abort();
  close_device(closing_.keep_claim,
               [report, is_awaited, alive = std::weak_ptr(alive_)](int, ConstBytes) {
                 if (is_awaited && !alive.expired()) report();
               });
  if (!is_awaited) report();
}

}  // namespace farblk
