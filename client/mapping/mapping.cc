#include "client/mapping/mapping.h"

#include "client/remote/replay_disk.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kOpenPatience{30};
constexpr std::chrono::seconds kStopPatience{8};
constexpr std::chrono::seconds kForcedStopPatience{2};
constexpr std::chrono::milliseconds kStopRecheck{250};
constexpr std::chrono::milliseconds kUserPatience{500};
constexpr std::chrono::milliseconds kUserRecheck{20};

}  // namespace

Mapping::Mapping(SystemLoop& loop, MappingParts& parts, const Connect& connect,
                 MappingEvents events)
    : loop_(loop),
      options_(parts.options),
      events_(std::move(events)),
      evidence_file_(parts.evidence_file),
      path_keys_(parts.path_keys),
      is_fresh_(!parts.evidence.opened),
      frontend_(std::move(parts.frontend)),
      review_(loop, [this] { review(); }),
      check_users_(loop, [this] { check_users(); }),
      open_deadline_(loop, [this] { on_open_deadline(); }),
      stop_deadline_(loop, [this] { on_stop_deadline(); }) {
  connect_disk(connect, parts.evidence);
  if (!is_patient()) open_deadline_.start(kOpenPatience);
  review_.schedule();
}

void Mapping::connect_disk(const Connect& connect, Evidence evidence) {
  options_.session.owner = evidence.owner;
  if (options_.session.session_name.empty()) {
    options_.session.session_name = default_session_name(options_.name, evidence.owner);
  }
  uplink_ = connect(options_.session);
  if (is_patient()) uplink_->start_logging();
  watcher_.changed = [this] { review_.schedule(); };
  uplink_->watch(watcher_);
  const auto store = [this](const Evidence& latest, Done stored) {
    // Once this has ended, the file may be that of a new mapping with the same name.
    phase_ >= Phase::ending ? stored(nullptr) : evidence_file_->store(latest, std::move(stored));
  };
  auto disk = std::make_unique<FirstQueue>(
      uplink_->block_client(), FirstQueueOptions{.export_name = options_.export_name,
                                                 .mode = options_.mode,
                                                 .smallest_request = frontend_->smallest_request(),
                                                 .queues = options_.queues,
                                                 .replay_memory = options_.replay.memory,
                                                 .idle_flush = options_.replay.idle_flush,
                                                 .waits_for_room = true,
                                                 .evidence = std::move(evidence),
                                                 .store_evidence = store,
                                                 .changed = watcher_.changed});
  disk_ = disk.get();
  metered_disk_ = std::make_shared<MeteredDisk>(
      loop_, std::make_unique<ReplayDisk>(loop_, std::move(disk), disk_->replay_log()), meter_);
  spares_.emplace(*uplink_, *disk_, options_.export_name, options_.session, path_keys_,
                  watcher_.changed);
}

std::string_view Mapping::status() const {
  if (phase_ >= Phase::draining) return "stopping";
  if (disk_->is_blocked()) return "blocked";
  if (phase_ != Phase::serving) return "starting";
  if (disk_->is_past_outage_limit()) return "failed";
  return is_reachable() ? "open" : "waiting";
}

MappingHealth Mapping::health() const {
  const TimePoint now = loop_.now();
  StatusClock clock = status_clock_;
  clock.observe(status(), now);
  MappingHealth health = clock.read(now);
  health.problem = problem();
  const TimePoint oldest = std::min(gate_.oldest_request().value_or(now), now);
  health.oldest_request = now - oldest;
  if (health.status != "open") return health;
  if (gate_.has_writes_without_room()) {
    health.status = "stalled";
    health.since = oldest;
    health.problem = "writes are waiting for room, since the server's pool is full";
  } else if (const auto failure = disk_->account().failures().current(now)) {
    health.status = "failing";
    health.since = failure->first;
    health.problem =
        fmt::format("a {} has failed: {}", name_of(failure->kind), errno_text(failure->error));
  } else if (health.oldest_request >= options_.slow_request) {
    health.status = "stalled";
    health.since = oldest;
    health.problem = fmt::format("a request is waiting for {}", disk_->holdup(oldest));
  }
  return health;
}

std::string Mapping::problem() const {
  if (disk_->problem()) return disk_->problem()->what();
  if (std::string of_frontend = frontend_->problem(); !of_frontend.empty()) return of_frontend;
  return queue_problem_.empty() && spares_ ? spares_->doubt() : queue_problem_;
}

std::vector<QueueThreads::Info> Mapping::queues() const {
  auto infos = further_queues_ ? further_queues_->describe() : std::vector<QueueThreads::Info>();
  infos.insert(infos.begin(), {uplink_->session().session_name(),
                               disk_->state() == RemoteState::open, metered_disk_->requests()});
  return infos;
}

std::string Mapping::action(std::string_view verb) const {
  return fmt::format("cannot {} {}", verb, printable(options_.name));
}

bool Mapping::is_reachable() const {
  return disk_->state() == RemoteState::open && uplink_->session().is_connected();
}

bool Mapping::waits_for_room() const {
  return gate_.has_writes_without_room() || disk_->replay_waits_for_room();
}

void Mapping::review() {
  status_clock_.observe(status(), loop_.now());
  events_.changed();
  if (phase_ < Phase::draining) review_queues();
  if (spares_) spares_->review();
  if (phase_ == Phase::serving && disk_->geometry().size != announced_size_) {
    announced_size_ = disk_->geometry().size;
    frontend_->resized(disk_->geometry());
  }
  // Only the farewell to the server is left, and that is not worth waiting out an outage.
  if (phase_ == Phase::closing && disk_->state() == RemoteState::closed &&
      !disk_->has_unflushed_writes() && !uplink_->session().is_connected()) {
    give_up();
  }
  if (phase_ != Phase::opening) return;
  if (disk_->is_waiting()) {
    // As in any outage that has lasted too long, applications are now better off with errors.
    if (!is_fresh_ && disk_->is_past_outage_limit()) return attach();
    if (is_patient()) return;
    if (const auto error = uplink_->unreachable(action("map"))) {
      fail_start(*error);
    }
  } else if (disk_->state() == RemoteState::rejected || !disk_->has_geometry()) {
    fail_start(*disk_->problem());
  } else if (const auto mismatch = is_fresh_ ? spares_->mismatch() : std::nullopt) {
    fail_start(*mismatch);  // Nothing tells which of the two disks was meant.
  } else if (!is_fresh_ || spares_->is_settled()) {
    attach();
  }
}

void Mapping::review_queues() {
  if (further_queues_) further_queues_->follow_paths();
  if (options_.queues == 1 || disk_->state() != RemoteState::open) return;
  std::string problem;
  if (disk_->round().number == 0) {
    problem = fmt::format("one queue of {} carries all I/O, since {}", options_.queues,
                          uplink_->session().peer().is_farblk
                              ? "the server's farblkd is too old for more; upgrade it"
                              : "a kernel server cannot keep several sessions' writes in order");
  } else if (!further_queues_ && phase_ != Phase::opening) {
    problem = fmt::format("one queue of {} carries all I/O; restart the mapping to use all",
                          options_.queues);
  }
  if (std::exchange(queue_problem_, problem) != problem && !problem.empty())
    log::warning("mapping {}: {}", options_.name, problem);
}

void Mapping::start_further_queues() {
  const bool server_cannot = disk_->state() == RemoteState::open && disk_->round().number == 0;
  if (options_.queues == 1 || server_cannot) return;
  ClientOptions session = options_.session;
  // Not after the first queue's session, which other mappings may share.
  session.session_name = default_session_name(options_.name, session.owner);
  further_queues_ =
      std::make_unique<QueueThreads>(*disk_, *uplink_, std::move(session), path_keys_, meter_);
}

void Mapping::on_open_deadline() {
  if (disk_->problem()) return fail_start(*disk_->problem());
  fail_start(Error(ETIMEDOUT, action("map"),
                   fmt::format("the server has not opened it in {} s", kOpenPatience.count()),
                   "see the server's log, or use --wait"));
}

RoomLine::Policy Mapping::room_policy(EventLoop& loop) {
  return {
      .patience = [limit = OutageClock::bounded(options_.session.outage_limit)] { return limit; },
      .gave_up =
          [this, &loop](IoKind kind) {
            meter_->count_failure(kind);
            disk_->account().failures().note(kind, ENOSPC, true, loop.now());
          }};
}

void Mapping::attach() {
  phase_ = Phase::attaching;
  open_deadline_.cancel();
  uplink_->start_logging();
  announced_size_ = disk_->geometry().size;
  try {
    start_further_queues();
    Offer offer{.name = options_.export_name, .geometry = disk_->geometry(), .gate = &gate_};
    offer.open = [this](EventLoop& loop) {
      auto view = std::make_shared<GatedDisk>(
          loop, &loop == &loop_ ? metered_disk_ : further_queues_->disk_on(loop), gate_);
      view->report_slow_requests(options_.slow_request, "mapping " + options_.name);
      view->set_room_policy(room_policy(loop));
      return view;
    };
    offer.is_reachable = [this] { return is_reachable(); };
    if (further_queues_) offer.further_loops = further_queues_->loops();
    frontend_->start(std::move(offer), [this](const Error* error) { on_attached(error); });
  } catch (const Error& error) {
    fail_start(error);
  }
}

void Mapping::on_attached(const Error* error) {
  if (phase_ != Phase::attaching) return;
  if (error != nullptr) return fail_start(*error);
  phase_ = Phase::serving;
  was_ready_ = true;
  review_.schedule();
  log::info("mapping {}: {}{} at {}", options_.name, format_size(announced_size_),
            disk_->geometry().read_only ? ", read-only," : "", address());
  events_.ready();
}

void Mapping::fail_start(const Error& error) {
  start_failure_ = error;
  stop(is_fresh_ ? Ending::unmap : Ending::restart, !is_fresh_);
}

// A client that has just disconnected still counts for a moment, which should not decide how a
// mapping ends.
void Mapping::after_passing_users(Duration patience, std::function<void()> act) {
  stop_awaiting_users();
  deferred_ = std::move(act);
  users_deadline_ = loop_.now() + patience;
  check_users();
}

void Mapping::check_users() {
  if (loop_.now() < users_deadline_ && phase_ < Phase::draining && !frontend_->usage().empty()) {
    check_users_.start(kUserRecheck);
  } else {
    stop_awaiting_users();
  }
}

void Mapping::stop_awaiting_users() {
  check_users_.cancel();
  if (const auto act = std::exchange(deferred_, {})) act();
}

void Mapping::terminate() {
  after_passing_users(kUserPatience, [this] {
    if (phase_ >= Phase::draining) return;
    // A restart must not be a way around a block, nor forget what an earlier run left behind.
    const bool unsettled = disk_->is_blocked() || (!was_ready_ && !is_fresh_);
    stop(Ending::restart,
         unsettled || (phase_ != Phase::opening && frontend_->expects_successor()));
  });
}

void Mapping::unmap(bool force, Done done) {
  after_passing_users(force ? Duration() : kUserPatience, [this, force, done = std::move(done)] {
    if (const auto obstacle = force ? std::nullopt : obstacle_to_unmap()) return done(&*obstacle);
    if (force) return start_unmap(Ending::forced_unmap, done);
    frontend_->withdraw_if_unused([this, done](const std::string& usage) {
      if (usage.empty()) return start_unmap(Ending::unmap, done);
      const Error busy(EBUSY, action("unmap"), usage, "stop using it first, or use --force");
      done(&busy);
    });
  });
}

void Mapping::start_unmap(Ending ending, const Done& done) {
  if (phase_ == Phase::ended) return done(nullptr);
  unmaps_.push_back(done);
  if (phase_ < Phase::draining) return stop(ending, false);
  if (phase_ == Phase::ending) return;
  if (ending == Ending::forced_unmap) {
    // After SIGTERM there may still be a device to remove, which takes a moment.
    const bool was_restart = std::exchange(ending_, ending) == Ending::restart;
    stop_deadline_.start(was_restart ? Duration(kForcedStopPatience) : kStopRecheck);
    frontend_->force_unmap();
  } else if (ending_ == Ending::restart) {
    // SIGTERM came while the device was being withdrawn, and there is none left for a successor.
    ending_ = ending;
    keep_evidence_ = false;
  }
}

std::optional<Error> Mapping::obstacle_to_unmap() const {
  if (phase_ >= Phase::draining) {
    return Error(EALREADY, action("unmap"), "it is already stopping", "use --force to hurry it");
  }
  const bool blocked = disk_->is_blocked();
  if (blocked || is_reachable() || !disk_->has_unflushed_writes()) return std::nullopt;
  return Error(ENOTCONN, action("unmap"), "the server is out of reach, and writes may be unflushed",
               "wait for it to return, or use --force");
}

void Mapping::resume(Done done) {
  if (phase_ >= Phase::draining || !disk_->is_blocked()) {
    throw Error(EALREADY, action("resume"), fmt::format("it is not blocked but {}", status()));
  }
  disk_->resume([this, done = std::move(done)](const Error* error) {
    if (error != nullptr || phase_ != Phase::serving) return done(error);
    review();  // The size first, which the partitions must fit into.
    frontend_->forget_contents([done] { done(nullptr); });
  });
}

void Mapping::stop(Ending ending, bool keep_evidence) {
  phase_ = Phase::draining;
  status_clock_.observe(status(), loop_.now());
  ending_ = ending;
  keep_evidence_ = keep_evidence;
  open_deadline_.cancel();
  spares_.reset();
  stop_deadline_.start(ending == Ending::forced_unmap ? kForcedStopPatience : kStopPatience);
  frontend_->stop(ending, [this] { on_drained(); });
}

void Mapping::on_drained() {
  if (phase_ < Phase::ending) phase_ = Phase::closing;
  // Unmapping is how an operator gets rid of a blocked disk, so that is no failure.
  const bool is_discarded = disk_->is_blocked() && ending_ != Ending::restart;
  disk_->close(keep_evidence_,
               [this, is_discarded](int error) { on_closed(is_discarded ? 0 : error); });
}

void Mapping::on_closed(int error) {
  is_idle_ = true;
  if (phase_ == Phase::ended) return events_.idle();
  if (phase_ == Phase::ending) return;
  const std::string_view fix = "the latest writes may be lost; see the logs of both ends";
  end(error == 0 ? std::nullopt : std::optional(Error(error, action("flush"), {}, fix)));
}

void Mapping::on_stop_deadline() {
  if (phase_ == Phase::ending) {
    const Error stuck(ETIMEDOUT, action("remove the evidence of"),
                      "the control socket's folder does not answer");
    return report_end(&stuck);
  }
  const bool is_replaying =
      disk_->state() == RemoteState::replaying && uplink_->session().is_connected();
  if (ending_ == Ending::forced_unmap || waits_for_room() || !(is_reachable() || is_replaying))
    return give_up();
  // Slow is not dead: a flush may take minutes. Only the caller need not wait for it.
  const Error slow(EINPROGRESS, "still unmapping " + printable(options_.name),
                   "the server has not finished flushing", "wait, or use --force");
  answer_unmaps(&slow);
  stop_deadline_.start(kStopRecheck);
}

// The draining and closing go on unseen, until they finish or drop_requests() cuts them short.
void Mapping::give_up() {
  frontend_->abandon();
  disk_->forbid_replay();
  if (further_queues_) further_queues_->catch_up();  // Or an error could overtake that.
  if (phase_ == Phase::closing && !disk_->has_unflushed_writes()) return end(std::nullopt);
  end(Error(ETIMEDOUT, action("flush"),
            waits_for_room() ? "the server's pool is full" : "the server does not answer",
            "writes that were not flushed may be lost"));
}

void Mapping::drop_requests() {
  disk_->abort();
  uplink_->session().close();
  if (further_queues_) further_queues_->close_sessions();
}

void Mapping::end(std::optional<Error> failure) {
  phase_ = Phase::ending;
  stop_awaiting_users();
  if (failure && ending_ == Ending::forced_unmap) {
    log::warning("{}", failure->what());
    failure.reset();
    keep_evidence_ = false;
  }
  stop_failure_ = std::move(failure);
  const bool never_used = is_fresh_ && !was_ready_;
  if (keep_evidence_ || (stop_failure_ && !never_used)) return report_end(nullptr);
  stop_deadline_.start(kStopPatience);
  evidence_file_->remove([this](const Error* error) { report_end(error); });
}

void Mapping::report_end(const Error* removal_error) {
  if (std::exchange(phase_, Phase::ended) == Phase::ended) return;
  stop_deadline_.cancel();
  evidence_file_->let_go();
  if (removal_error != nullptr) stop_failure_ = *removal_error;
  answer_unmaps(stop_failure_ ? &*stop_failure_ : nullptr);
  const std::optional<Error>& failure = start_failure_ ? start_failure_ : stop_failure_;
  events_.ended(failure ? &*failure : nullptr);
  if (is_idle_) events_.idle();
}

void Mapping::answer_unmaps(const Error* error) {
  for (const Done& done : std::exchange(unmaps_, {})) done(error);
}

}  // namespace farblk
