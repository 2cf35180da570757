#include "client/remote/first_queue.h"

#include <algorithm>

#include "client/remote/open_verdict.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr Duration kPauseAfterWithdrawal = std::chrono::milliseconds(2);
constexpr Duration kUsualRecordingTime = std::chrono::seconds(1);
constexpr Duration kShortestReopenPause = std::chrono::milliseconds(100);
constexpr Duration kLongestReopenPause = std::chrono::seconds(1);
// A disk in use waits as in any outage. Whoever maps a new one would sooner hear the reason.
constexpr std::chrono::seconds kPatienceAtFirst{2};

}  // namespace

FirstQueue::FirstQueue(BlockClient& client, const RemoteOptions& options,
                       std::function<void()> changed)
    : client_(client),
      options_(options),
      geometry_{
          .size = options.evidence.size,
          .block_size = options.evidence.block_size,
          .preferred_block_size = std::max<std::uint32_t>(options.evidence.block_size, kPageSize),
          .read_only = !options.evidence.writable || options.mode == AccessMode::read_only},
      account_({.queues = options.queues,
                .replay_memory = options.mode != AccessMode::read_only ? options.replay.memory : 0,
                .inherits_unflushed_writes = !options.evidence.clean,
                .inherited_flush_error = options.evidence.owed_flush_error,
                .on_half_full =
                    lifeline_.guard_on(loop(), [this] { background_flush_.on_log_half_full(); }),
                .on_owed_error_change = lifeline_.guard_on(
                    loop(), [this] { evidence_.store_owed_flush_error(options_.export_name); })}),
      evidence_(options.evidence, options.evidence_home, account_.ledger()),
      own_arena_(client.make_arena(client.has_members() ? client.arena().capacity() : 0)),
      detour_arena_(client.make_arena(options_.queues > 1 ? client.arena().capacity() : 0)),
      io_(client, *this, account_, 0,
          {.device_closed = [this] { handle(RemoteEvent::device_closed); },
           .outage_expired = [this] { changed_.schedule(); }}),
      replay_(client, *this, account_,
              {.finished = [this] { on_replayed(); },
               .interrupted = [this] { handle(RemoteEvent::put_off); },
               .failed = [this](int error) { on_replay_failed(error); },
               .room_changed = [this] { on_replay_room_changed(); },
               .idle = [this] { on_own_request_ended(); }}),
      background_flush_(client, io_, account_.ledger(), options_.replay.idle_flush,
                        [this] { on_own_request_ended(); }),
      changed_(client.loop(), std::move(changed)),
      pause_(client.loop(), [this] { on_connected(); }),
      slow_recording_(client.loop(), [this] { io_.hold(); }) {
  if (options_.export_name.size() > kMaxNameSize) {
    throw Error(ENAMETOOLONG, action(), "its name is over 254 bytes");
  }
  account_.set_disk_size(geometry_.size);
  client_.join(*this);
  on_connected();
}

std::string FirstQueue::action() const { return action_on(options_.export_name, evidence()); }

Error FirstQueue::danger(int code, std::string_view why) const {
  return blocking_error(code, action(), why);
}

std::string_view FirstQueue::replay_state() const {
  const ReplayLog& copies = account_.ledger().copies();
  if (copies.mode() == ReplayLog::Mode::off) return "off";
  if (!copies.is_complete()) return "exposed";
  return copies.mode() == ReplayLog::Mode::keeping ? "ready" : "needless";
}

// The state.

void FirstQueue::handle(RemoteEvent event, std::optional<Error> reason) {
  const auto next = next_state(state_, event);
  if (!next) return;
  const bool was_replaying = std::exchange(state_, *next) == RemoteState::replaying;
  has_replay_failed_ = false;
  stay_.cut();
  if (round_.number != 0) set_round({});
  size_queries_due_ = 0;
  pause_.cancel();
  slow_recording_.cancel();
  // Requests that have waited for the replay beyond their deadline should not fail at its very end.
  if (was_replaying && state_ == RemoteState::recording) slow_recording_.start(kUsualRecordingTime);
  replay_.stop();
  background_flush_.set_enabled(state_ == RemoteState::open);
  changed_.schedule();
  if (state_ == RemoteState::blocked && event == RemoteEvent::session_lost) {
    reason = danger(ENOTCONN, "the connection was lost");
  }
  if (reason) {
    const bool is_news = !problem_ || std::string_view(problem_->what()) != reason->what();
    if (is_blocked()) log::error("{}", reason->what());
    if (is_waiting() && is_news &&
        (evidence().opened || options_.is_patient || reason->code() == ENOMEDIUM))
      log::warning("{} (still trying)", reason->what());
    problem_ = std::move(reason);
  }
  enter_state(event);
}

void FirstQueue::enter_state(RemoteEvent event) {
  switch (state_) {
    case RemoteState::waiting:
      io_.hold();
      answer_resume(std::nullopt);
      if (event == RemoteEvent::session_lost) return;
      // Often the server only wants to change its terms, as at the end of a migration.
      if (event == RemoteEvent::withdrawn) return pause_.start(kPauseAfterWithdrawal);
      if (!first_refusal_) first_refusal_ = client_.loop().now();
      return pause_.start(std::clamp((client_.loop().now() - *first_refusal_) / 4,
                                     kShortestReopenPause, kLongestReopenPause));
    case RemoteState::opening:
      io_.hold();
      return ask_to_open();
    case RemoteState::overriding:
      return ask_to_open();
    case RemoteState::replaying:
      io_.hold_for_replay();
      if (device_) replay_.start(*device_);
      return;
    case RemoteState::recording:
    case RemoteState::recording_override:
      return record_evidence();
    case RemoteState::inquiring:
      io_.hold();
      return query_size();
    case RemoteState::open:
      problem_.reset();
      first_refusal_.reset();
      if (granted_.group != Uuid()) set_round({rounds_asked_for_, granted_.group});
      if (device_) io_.start(*device_, round_.number);
      // Such a flush costs nothing, and after a migration the server waits for it.
      if (granted_.writes_are_durable && has_unflushed_writes()) background_flush_.flush();
      if (std::exchange(has_unseen_news_, false)) query_size();
      return answer_resume(std::nullopt);
    case RemoteState::blocked:
    case RemoteState::rejected:
      close_device(false);  // The session may live on for other disks, and would hold this one.
      io_.refuse();
      if (!resumed_) return;
      // The override may have been stored before it failed, and a restart must not carry it out.
      return evidence_.store(
          evidence(),
          [&loop = client_.loop(), done = std::exchange(resumed_, nullptr), error = problem_](
              const Error*) { loop.post([done, error] { done(error ? &*error : nullptr); }); });
    case RemoteState::closed:
      io_.refuse();
      return answer_resume(Error(ESHUTDOWN, action(), "the mapping is closing"));
  }
}

void FirstQueue::set_round(Round round) {
  round_ = round;
  account_.begin_round(round.number);
  for (const auto& changed : watchers_) changed();
}

void FirstQueue::on_trouble(std::uint64_t round) {
  if (round == round_.number) handle(RemoteEvent::device_closed);
}

void FirstQueue::on_connected() {
  if (client_.has_session()) handle(RemoteEvent::may_ask);
}

void FirstQueue::on_session_lost() {
  device_.reset();
  handle(RemoteEvent::session_lost);
}

void FirstQueue::on_slot_available() {
  io_.pump();
  replay_.io().pump();
}

void FirstQueue::on_news() {
  io_.check_for_outage();
  changed_.schedule();
  if (state_ == RemoteState::replaying || state_ == RemoteState::recording ||
      state_ == RemoteState::recording_override) {
    has_unseen_news_ = true;
  }
  // A notice may have been lost with a path, so we ask at each change.
  if (state_ == RemoteState::open && client_.session().is_connected()) query_size();
}

// Opening.

void FirstQueue::ask_to_open() {
  const OpenRequest request{.mode = promised_mode_.value_or(options_.mode),
                            .name = options_.export_name,
                            .owner = evidence().owner,
                            .run = evidence().run,
                            .resumes = evidence().opened && state_ != RemoteState::overriding,
                            .expected = evidence_.expectation(),
                            .round = options_.queues > 1 ? ++rounds_asked_for_ : 0,
                            .can_replay = may_replay_ && replay_log().is_complete(),
                            .waits_for_room = options_.waits_for_room,
                            .baseline_id = options_.baseline_id};
  const ServerDialect& dialect = client_.dialect();
  client_.call(request.name, dialect.open(request),
               [this, &client = client_, &dialect, request, stay = stay_.watch()](
                   int error, ConstBytes bytes) {
                 OpenAnswer answer = dialect.read_open_answer(request, error, bytes);
                 if (stay.holds()) return on_open_answer(std::move(answer));
                 if (!answer.device || !client.has_session()) return;
                 const bool keeps_claim = request.resumes && request.expected.has_unflushed_writes;
                 client.call(request.name, dialect.close(answer.device->id, keeps_claim),
                             [](int, ConstBytes) {});
               });
}

void FirstQueue::on_open_answer(OpenAnswer answer) {
  if (answer.device) device_ = answer.device;
  const OpenSituation situation{
      .export_name = options_.export_name,
      .evidence = evidence(),
      .smallest_request = options_.smallest_request,
      .max_io_size = client_.session().limits().max_io_size,
      .is_override = state_ == RemoteState::overriding,
      .is_connected = client_.session().is_connected(),
      .has_patience = options_.is_patient || !first_refusal_ ||
                      !loop().has_passed(kPatienceAtFirst, *first_refusal_)};
  if (const auto verdict = objection_to(answer.reply, situation)) {
    handle(verdict->event, verdict->reason);
    // Any other server has other claims, and would only block us.
    if (verdict->event == RemoteEvent::put_off && (evidence().has_gateways || !evidence().opened))
      client_.try_another_server();
    return;
  }
  granted_ = std::move(answer.reply);
  if (options_.queues == 1) granted_.group = {};  // We have not asked for one.
  const bool has_lost_writes = state_ == RemoteState::opening && evidence().opened &&
                               has_unflushed_writes() &&
                               granted_.cache_epoch != evidence().cache_epoch;
  if (!has_lost_writes) return handle(RemoteEvent::granted);
  // The log may have overflowed since we asked.
  if (!granted_.allows_replay || !may_replay_ || !replay_log().begin_replay())
    return handle(RemoteEvent::danger, danger(ESTALE, kWritesMayBeLost));
  log::warning("export {}: the server has lost its cache, so the unflushed writes are sent again",
               options_.export_name);
  handle(RemoteEvent::cache_lost);
}

// Without room, the replay may take for ever, so the other requests wait as in an outage.
void FirstQueue::on_replay_room_changed() {
  changed_.schedule();
  problem_.reset();
  if (!replay_.waits_for_room()) return io_.hold_for_replay();
  io_.hold();
  problem_ =
      Error(ENOSPC, action(), "the server has lost unflushed writes, and has no room for them",
            "make room in its pool");
  log::warning("{} (still trying)", problem_->what());
  answer_resume(std::nullopt);
}

// Only now may the evidence get the new epoch. With it, a successor would resume over lost writes.
void FirstQueue::on_replayed() {
  ++replays_;
  account_.failures().clear();
  log::info("export {}: replayed and flushed {}", options_.export_name,
            format_size(replay_.bytes_sent()));
  handle(RemoteEvent::granted);
}

// These writes have been answered, so nobody is left to get the error.
void FirstQueue::on_replay_failed(int error) {
  handle(RemoteEvent::danger,
         Error(error, action(),
               "the server has lost unflushed writes, and sending them again has failed: " +
                   errno_text(error),
               "the mapping still has them; mend the disk and run 'farblk resume', or give them up "
               "with 'farblk unmap --force'"));
  has_replay_failed_ = true;
}

void FirstQueue::record_evidence() {
  Evidence fresh = evidence_.after_open(granted_, options_.mode);
  // Not clean from now on, so that a successor assumes the worst if we crash.
  const bool adds_no_risk = !fresh.writable || (granted_.writes_are_durable && io_.is_quiet());
  fresh.clean = adds_no_risk && (is_blocked() || !has_unflushed_writes());
  evidence_.store(fresh, stay_.guard([this, fresh](const Error* error) {
    if (error == nullptr) return adopt(fresh);
    handle(evidence().opened ? RemoteEvent::put_off : RemoteEvent::turned_down, *error);
  }));
}

void FirstQueue::adopt(const Evidence& fresh) {
  evidence_.adopt(fresh);
  account_.failures().forget_passing_ones();
  if (state_ == RemoteState::recording_override) {
    account_.ledger().forget();
    account_.failures().clear();
  }
  replay_log().set_mode(granted_.writes_are_durable ? ReplayLog::Mode::needless
                        : granted_.allows_replay    ? ReplayLog::Mode::keeping
                                                    : ReplayLog::Mode::off);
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
  handle(RemoteEvent::recorded);
}

void FirstQueue::resume(Done done) {
  std::optional<Error> obstacle;
  if (state_ != RemoteState::blocked) {
    obstacle.emplace(EALREADY, "nothing to resume",
                     is_blocked()   ? "the mapping is resuming already"
                     : is_waiting() ? "the mapping is waiting for its server"
                                    : "the mapping is not blocked");
  } else if (!client_.session().is_connected()) {
    obstacle.emplace(ENOTCONN, action(), "no path is up", "try again when the server is back");
  }
  if (obstacle) return loop().post([done = std::move(done), error = *obstacle] { done(&error); });
  resumed_ = std::move(done);
  handle(has_replay_failed_ ? RemoteEvent::retried : RemoteEvent::overridden);
}

void FirstQueue::answer_resume(const std::optional<Error>& error) {
  if (!resumed_) return;
  loop().post(
      [done = std::exchange(resumed_, nullptr), error] { done(error ? &*error : nullptr); });
}

// The size. The same question tells why the server has closed a device.

void FirstQueue::query_size() {
  auto question = device_ ? device_->dialect->query_size(device_->id) : std::nullopt;
  if (!question) {
    if (state_ == RemoteState::inquiring) on_size(ENOTCONN, {});
    return;
  }
  if (size_queries_due_++ != 0) return;
  client_.call(options_.export_name, std::move(*question),
               [this, stay = stay_.watch()](int error, ConstBytes reply) {
                 if (!stay.holds()) return;
                 const bool ask_again = std::exchange(size_queries_due_, 0) > 1;
                 on_size(error, reply);
                 if (ask_again && stay.holds()) query_size();
               });
}

void FirstQueue::on_size(int error, ConstBytes reply) {
  std::uint64_t size = 0;
  if (error == ENOENT) {
    device_.reset();
    handle(RemoteEvent::withdrawn);
  } else if (state_ == RemoteState::inquiring && granted_.group != Uuid() &&
             (error == 0 || error == ETIMEDOUT)) {
    handle(RemoteEvent::round_ended);
  } else if (error == ENOTCONN || (state_ == RemoteState::inquiring && error != ETIMEDOUT)) {
    // An operator has closed it or released its claim, or a later run has taken it over.
    device_.reset();
    handle(RemoteEvent::danger, danger(ENOTCONN, "the server has closed it"));
  } else if (error != 0) {
    handle(RemoteEvent::put_off);
  } else if (Decoder(reply)(size).ok() && size != geometry_.size) {
    resize(size);
  }
}

void FirstQueue::resize(std::uint64_t size) {
  if (size < geometry_.size || !is_plausible({.size = size})) {
    close_device(true);
    return handle(
        RemoteEvent::danger,
        danger(ESTALE, fmt::format("its size has gone from {} to {} bytes", geometry_.size, size)));
  }
  Evidence fresh = evidence();
  fresh.size = size;
  evidence_.store(fresh, stay_.guard([this, size](const Error* error) {
    if (size <= geometry_.size) return;
    if (error != nullptr) {
      return log::error("export {}: keeping its old size: {}", options_.export_name, error->what());
    }
    log::info("export {}: it has grown to {} bytes", options_.export_name, size);
    geometry_.size = size;
    evidence_.adopt_size(size);
    account_.set_disk_size(size);
    changed_.schedule();
  }));
}

// Closing.

void FirstQueue::close_device(bool keep_claim, BlockClient::Reply done) {
  const auto device = std::exchange(device_, std::nullopt);
  if (!device) return;
  client_.call(options_.export_name, device->dialect->close(device->id, keep_claim),
               std::move(done));
}

void FirstQueue::close(bool keep_claim, std::function<void(int)> done) {
  background_flush_.set_enabled(false);
  closing_.disk = this;
  closing_.keep_claim = keep_claim;
  closing_.closed = std::move(done);
  closing_.kind = IoKind::flush;
  closing_.done = [](Io& io) { static_cast<Closing&>(io).disk->store_last_evidence(io.error); };
  // An error that the application is owed passes on to a successor. With none, the caller gets it.
  using enum RemoteIo::Sender;
  if (has_unflushed_writes())
    return io_.submit(closing_, TimePoint::max(), keep_claim ? mapping : application);
  store_last_evidence(keep_claim ? 0 : account_.ledger().result_of_users_flush(0));
}

void FirstQueue::store_last_evidence(int flush_error) {
  Evidence fresh = evidence();
  fresh.clean = !has_unflushed_writes();
  evidence_.store(fresh, [this, flush_error](const Error* error) {
    if (error != nullptr) log::warning("{}", error->what());
    finish_closing(flush_error);
  });
}

void FirstQueue::on_own_request_ended() {
  if (const auto flush_error = std::exchange(closing_.deferred, {})) finish_closing(*flush_error);
}

void FirstQueue::finish_closing(int flush_error) {
  if (!replay_.is_idle() || !background_flush_.is_idle()) {
    closing_.deferred = flush_error;  // The session may outlive us, and must not call back then.
    return;
  }
  // Posted, so that the caller may destroy the disk and the session from it.
  const auto report = [&loop = client_.loop(), done = std::move(closing_.closed), flush_error] {
    loop.post([done, flush_error] { done(flush_error); });
  };
  // In an outage nobody waits for the close, but a session that other disks keep will deliver it.
  const bool is_awaited = state_ == RemoteState::open && client_.session().is_connected();
  abort();
  close_device(closing_.keep_claim, lifeline_.guard([report, is_awaited](int, ConstBytes) {
    if (is_awaited) report();
  }));
  if (!is_awaited) report();
}

}  // namespace farblk
