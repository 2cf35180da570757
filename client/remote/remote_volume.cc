#include "client/remote/remote_volume.h"

#include "client/remote/replay_disk.h"
#include "core/check.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk {

RemoteVolume::RemoteVolume(EventLoop& loop, RemoteOptions options, const Connect& connect)
    : loop_(loop),
      options_(std::move(options)),
      review_(loop, [this] { review(); }),
      uplink_(connect_uplink(connect)),
      first_(std::make_shared<FirstQueue>(uplink_->block_client(), options_,
                                          [this] { review_.schedule(); })),
      stack_(stack_setup()) {
  watcher_.changed = [this] { review_.schedule(); };
  uplink_->watch(watcher_);
  spares_.emplace(*uplink_, *first_, options_.export_name, options_.session, watcher_.changed);
}

std::shared_ptr<Uplink> RemoteVolume::connect_uplink(const Connect& connect) {
  ClientOptions& session = options_.session;
  session.owner = options_.evidence.owner;
  if (session.session_name.empty())
    session.session_name = default_session_name(options_.name, session.owner);
  return connect ? connect(session) : std::make_shared<Uplink>(loop_, session);
}

Stack::Setup RemoteVolume::stack_setup() {
  const auto open_queue = [this](EventLoop& loop) -> std::shared_ptr<Disk> {
    if (&loop == &loop_) return first_;
    FARBLK_CHECK(further_.has_value());
    return further_->queue_on(loop);
  };
  const auto keep_copies = [this](EventLoop& loop,
                                  std::shared_ptr<Disk> queue) -> std::shared_ptr<Disk> {
    ReplayLog& log = first_->replay_log();
    if (options_.replay_filter) return options_.replay_filter(std::move(queue), log);
    return log.capacity() == 0 ? queue : std::make_shared<ReplayDisk>(loop, std::move(queue), log);
  };
  return {.base = {open_queue}, .durability = keep_copies};
}

std::vector<EventLoop*> RemoteVolume::start_queues() {
  has_started_queues_ = true;
  const bool server_cannot = first_->state() == RemoteState::open && first_->round().number == 0;
  if (options_.queues == 1 || server_cannot) return {};
  return further_.emplace(*first_, *uplink_, options_).loops();
}

std::unique_ptr<GatedDisk> RemoteVolume::open(EventLoop& loop) {
  const RoomLine::Policy room_policy{
      .patience = [limit = OutageClock::bounded(options_.session.outage_limit)] { return limit; },
      .gave_up =
          [this, &loop](IoKind kind) {
            meter_->count_failure(kind);
            first_->account().failures().note(kind, ENOSPC, true, loop.now());
          }};
  return stack_.open(loop, {.label = "mapping " + options_.name,
                            .slow_request = options_.slow_request,
                            .room_policy = room_policy,
                            .meter = meter_});
}

std::vector<QueueInfo> RemoteVolume::queues() const {
  auto infos = further_ ? further_->describe() : std::vector<QueueInfo>();
  infos.insert(infos.begin(), {uplink_->session().session_name(),
                               first_->state() == RemoteState::open, first_->requests()});
  return infos;
}

bool RemoteVolume::is_reachable() const {
  return first_->state() == RemoteState::open && uplink_->session().is_connected();
}

bool RemoteVolume::waits_for_room() const {
  return gate().has_writes_without_room() || first_->replay_waits_for_room();
}

Duration RemoteVolume::oldest_request() const {
  const TimePoint now = loop_.now();
  return now - std::min(gate().oldest_request().value_or(now), now);
}

std::optional<RemoteVolume::Trouble> RemoteVolume::trouble() const {
  using enum Trouble::Kind;
  const Duration age = oldest_request();
  const TimePoint oldest = loop_.now() - age;
  if (gate().has_writes_without_room())
    return Trouble{stalled, oldest, "writes are waiting for room, since the server's pool is full"};
  if (const auto failure = first_->account().failures().current(loop_.now())) {
    return Trouble{
        failing, failure->first,
        fmt::format("a {} has failed: {}", name_of(failure->kind), errno_text(failure->error))};
  }
  if (age < options_.slow_request) return std::nullopt;
  return Trouble{stalled, oldest,
                 fmt::format("a request is waiting for {}", first_->holdup(oldest))};
}

std::string RemoteVolume::shortfall() const {
  return queue_problem_.empty() && spares_ ? spares_->doubt() : queue_problem_;
}

void RemoteVolume::review() {
  if (spares_) {
    review_queues();
    spares_->review();
  }
  if (options_.changed) options_.changed();
}

void RemoteVolume::review_queues() {
  if (further_) further_->follow_paths();
  if (options_.queues == 1 || first_->state() != RemoteState::open) return;
  std::string problem;
  if (first_->round().number == 0) {
    problem = fmt::format(
        "one queue of {} carries all I/O, since a kernel server cannot keep several sessions' "
        "writes in order",
        options_.queues);
  } else if (!further_ && has_started_queues_) {
    problem = fmt::format("one queue of {} carries all I/O; restart the mapping to use all",
                          options_.queues);
  }
  if (std::exchange(queue_problem_, problem) != problem && !problem.empty())
    log::warning("mapping {}: {}", options_.name, problem);
}

void RemoteVolume::close(bool keep_claim, std::function<void(int)> done) {
  begin_closing();
  first_->close(keep_claim, std::move(done));
}

void RemoteVolume::give_up() {
  first_->forbid_replay();
  if (further_) further_->catch_up();  // Or an error could overtake what the caller has posted.
}

void RemoteVolume::settle_evidence(bool is_kept, Done done) {
  if (!is_kept) return first_->evidence_keeper().remove(std::move(done));
  first_->evidence_keeper().leave_for_successor();
  done(nullptr);
}

void RemoteVolume::drop_requests() {
  first_->abort();
  uplink_->session().close();
  if (further_) further_->close_sessions();
}

}  // namespace farblk
