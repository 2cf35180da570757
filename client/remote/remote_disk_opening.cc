// The part of FirstQueue that opens the export, and decides whether the mapping may resume.
#include <algorithm>

#include "client/remote/first_queue.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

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

void FirstQueue::ask_to_open() {
  OpenRequest request{.mode = promised_mode_.value_or(options_.mode),
                      .name = options_.export_name,
                      .owner = evidence().owner,
                      .run = evidence().run,
                      .resumes = evidence().opened && state_ != RemoteState::overriding,
                      .round = options_.queues > 1 ? ++rounds_asked_for_ : 0};
  request.can_replay = may_replay_ && replay_log().is_complete();
  request.waits_for_room = options_.waits_for_room;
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
                 const bool keeps_claim = request.resumes && request.expected.has_unflushed_writes;
                 client.call(request.name, dialect.close(answer.device->id, keeps_claim),
                             [](int, ConstBytes) {});
               });
}

void FirstQueue::on_open_answer(OpenAnswer answer) {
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
        RemoteEvent::danger,
        Error(ESTALE, action(),
              fmt::format(
                  "its sectors have grown from {} to {} bytes, so smaller requests would fail",
                  told, offered.block_size),
              "export it as before, or with sector-size=, and run 'farblk resume'; or unmap it and "
              "map it again"));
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

void FirstQueue::on_open_failed(const OpenReply& refusal) {
  const int code = refusal.error == EAGAIN && refusal.is_unavailable ? ENOMEDIUM : refusal.error;
  const std::string why = printable(refusal.reason);
  if (state_ == RemoteState::overriding || (evidence().opened && is_evidence_of_danger(code))) {
    return handle(RemoteEvent::danger, danger(code, why));
  }
  const bool is_impatient =
      first_refusal_ && client_.loop().has_passed(kPatienceAtFirst, *first_refusal_);
  const bool may_pass = code == ENOMEDIUM || (code == EAGAIN && !is_impatient);
  if (evidence().opened || !client_.session().is_connected() || may_pass) {
    handle(RemoteEvent::put_off, Error(code, action(), why));
    // Any other server has other claims, and would only block us.
    if (evidence().has_gateways || !evidence().opened) client_.try_another_server();
    return;
  }
  handle(RemoteEvent::turned_down, Error(code, action(), why, fix_for_first_open(code)));
}

void FirstQueue::record_evidence() {
  Evidence fresh = evidence();
  fresh.opened = true;
  fresh.disk_id = granted_.disk_id;
  fresh.size = granted_.geometry.size;
  fresh.block_size =
      std::max(granted_.geometry.block_size, evidence().opened ? fresh.block_size : 1);
  fresh.writable = !granted_.geometry.read_only && options_.mode != AccessMode::read_only;
  fresh.cache_epoch = granted_.cache_epoch;
  fresh.generation = granted_.generation;
  fresh.has_gateways = granted_.has_gateways;
  // Not clean from now on, so that a successor assumes the worst if we crash.
  const bool adds_no_risk = !fresh.writable || (granted_.writes_are_durable && io_.is_quiet());
  fresh.clean = adds_no_risk && (is_blocked() || !has_unflushed_writes());
  store(fresh, [this, fresh, stay = std::weak_ptr(stay_)](const Error* error) {
    if (stay.expired()) return;
    if (error == nullptr) return adopt(fresh);
    handle(evidence().opened ? RemoteEvent::put_off : RemoteEvent::turned_down, *error);
  });
}

void FirstQueue::adopt(const Evidence& fresh) {
  options_.evidence = fresh;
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

void FirstQueue::store(const Evidence& fresh, const Done& done) {
  if (!options_.store_evidence) return done(nullptr);
  last_stored_ = fresh;
  last_stored_.owed_flush_error = account_.ledger().owed_flush_error();
  options_.store_evidence(last_stored_, [alive = std::weak_ptr(alive_), done](const Error* error) {
    if (!alive.expired()) done(error);
  });
}

void FirstQueue::store_owed_flush_error() {
  if (last_stored_.owed_flush_error == account_.ledger().owed_flush_error()) return;
  store(last_stored_, [this](const Error* error) {
    if (error == nullptr) return;
    log::error("export {}: a restart of the mapping may forget a failed flush: {}",
               options_.export_name, error->what());
  });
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
  if (obstacle) {
    client_.loop().post([done = std::move(done), error = *obstacle] { done(&error); });
    return;
  }
  resumed_ = std::move(done);
  handle(has_replay_failed_ ? RemoteEvent::retried : RemoteEvent::overridden);
}

void FirstQueue::answer_resume(const std::optional<Error>& error) {
  if (!resumed_) return;
  client_.loop().post(
      [done = std::exchange(resumed_, nullptr), error] { done(error ? &*error : nullptr); });
}

}  // namespace farblk
