#include "client/remote/remote_io.h"

#include <fmt/format.h>

#include <algorithm>

namespace farblk {
namespace {

constexpr int kDiverted = -1;  // In place of an errno value.

rnbd::Operation operation_for(IoKind kind) {
  switch (kind) {
    case IoKind::read:
      return rnbd::kRead;
    case IoKind::write:
      return rnbd::kWrite;
    case IoKind::flush:
      return rnbd::kFlush;
    case IoKind::trim:
      return rnbd::kDiscard;
    case IoKind::zero:
      return rnbd::kWriteZeroes;
    case IoKind::prefetch:
      return rnbd::kPrefetch;
    case IoKind::extents:
      break;
  }
  return rnbd::kExtents;
}

// These mean nothing to a disk's user, and NBD gives ESHUTDOWN a meaning.
bool is_transports_error(int status) {
  return status == ECONNRESET || status == ETIMEDOUT || status == ESHUTDOWN || status == ENOTCONN;
}

bool is_bulk(const Io& io) { return moves_data(io.kind) && io.length >= BulkWindow::kSmallestBulk; }

}  // namespace

RemoteIo::RemoteIo(BlockClient& client, BlockClient::Member& member, QueueAccount& account,
                   std::size_t queue, Events events)
    : client_(client),
      member_(member),
      account_(account),
      queue_(queue),
      events_(std::move(events)),
      clock_(client.loop(), client.outage_limit(), client.path_timeout(),
             [this] {
               fail_waiting(false);
               events_.outage_expired();
             }),
      next_deadline_(client.loop(), [this] { on_deadline(); }),
      retry_bulk_(client.loop(), [this] { pump(); }),
      completer_(client.loop()) {}

void RemoteIo::submit(Io& io, TimePoint deadline, Sender sender) {
  if (io.admitted) deadline = std::min(deadline, clock_.latest_deadline(*io.admitted));
  // A filter has kept it in line behind another, and that one was not just waiting for the disk.
  const bool was_held_up = io.admitted && client_.has_lost_a_path_since(deadline);
  if (mode_ == Mode::refusing || clock_.is_past_limit() || was_held_up) {
    completer_.finish_later(io, EIO);
    return;
  }
  Job& job = jobs_.take();
  job.io = &io;
  job.sender = sender;
  job.cut = 0;
  job.flush_after = false;
  job.flushing = io.kind == IoKind::flush;
  job.error = 0;
  job.deadline.at = std::min(deadline, clock_.deadline());
  deadlines_.insert_sorted(job.deadline, [](auto& one, auto& other) { return one.at < other.at; });
  if (!next_deadline_.is_running() || job.deadline.at < clock_.deadline())
    next_deadline_.start(deadlines_.front().at - client_.loop().now());
  (is_bulk(io) ? uncut_bulk_ : uncut_).push_back(job);
  if (moves_data(io.kind) && !is_bulk(io)) bulk_window_.on_small_request(client_.loop().now());
  pump();
}

void RemoteIo::start(const RemoteDevice& device, std::uint64_t round) {
  device_ = device;
  round_ = round;
  ++openings_;
  const std::uint32_t slot_size = client_.session().limits().max_io_size;
  if (device.dialect->needs_zeroes_as_data() && zeroes_.bytes().size() < slot_size) {
    zeroes_ = client_.session().allocate(slot_size);
  }
  mode_ = Mode::running;
  check_for_outage();
  pump();
}

void RemoteIo::hold() {
  mode_ = Mode::holding;
  check_for_outage();
}

void RemoteIo::hold_for_replay() {
  mode_ = Mode::holding_for_replay;
  check_for_outage();
}

void RemoteIo::divert() {
  mode_ = Mode::diverting;
  check_for_outage();
  pump();
}

void RemoteIo::divert_unstarted() {
  end_uncut(kDiverted, [](const Job& job) { return job.cut == 0; });
}

void RemoteIo::refuse() {
  mode_ = Mode::refusing;
  check_for_outage();
  fail_waiting(false);
}

void RemoteIo::check_for_outage() {
  const bool is_served = (mode_ == Mode::running || mode_ == Mode::holding_for_replay) &&
                         client_.session().is_connected();
  clock_.set_outage(!is_served && mode_ != Mode::diverting);
  if (clock_.is_outage()) fail_waiting(true);
}

std::string_view RemoteIo::holdup(TimePoint since) const {
  const bool is_path_trouble =
      !client_.session().is_connected() || client_.has_lost_a_path_since(since);
  return is_path_trouble ? "the network" : "the server";
}

void RemoteIo::on_deadline() {
  constexpr Duration kLeastPause = std::chrono::milliseconds(10);  // Many may end together.
  const TimePoint now = client_.loop().now();
  while (!deadlines_.empty() && deadlines_.front().at <= now) deadlines_.pop_front();
  if (!deadlines_.empty()) next_deadline_.start(std::max(deadlines_.front().at - now, kLeastPause));
  for (const Piece& piece : in_flight_) {
    if (piece.job->is_overdue()) expire(piece);
  }
  check_for_outage();
}

void RemoteIo::expire(const Piece& piece) {
  piece.call != 0 ? client_.expire_call(piece.call) : client_.session().expire(piece.slot);
}

void RemoteIo::fail_waiting(bool only_overdue, int error) {
  List<Piece> pieces;
  pieces.splice(unsent_);
  while (Piece* piece = pieces.pop_front()) {
    const bool may_wait = only_overdue && !piece->job->is_overdue();
    may_wait ? unsent_.push_back(*piece) : finish_later(end_piece(*piece, error));
  }
  end_uncut(error, [only_overdue](const Job& job) { return !only_overdue || job.is_overdue(); });
}

void RemoteIo::end_uncut(int error, const std::function<bool(const Job&)>& is_meant) {
  for (List<Job>* line : {&uncut_, &uncut_bulk_}) {
    List<Job> jobs;
    jobs.splice(*line);
    while (Job* job = jobs.pop_front()) {
      if (is_meant(*job)) {
        job->error = error;
        finish_later(end_if_complete(*job));
      } else {
        line->push_back(*job);
      }
    }
  }
}

bool RemoteIo::writes_zeroes_by_hand(const Io& io) const {
  return io.kind == IoKind::zero && device_.dialect->needs_zeroes_as_data();
}

std::uint64_t RemoteIo::longest_piece(const Io& io) const {
  if (moves_data(io.kind) || writes_zeroes_by_hand(io)) {
    return client_.session().limits().max_io_size;
  }
  return io.kind == IoKind::trim ? device_.max_trim : kMaxRange;
}

// When slots are short, the two lines take turns.
RemoteIo::Job* RemoteIo::next_job() {
  const bool may_be_bulk = !uncut_bulk_.empty() && bulk_window_.is_open(client_.loop().now());
  if (!may_be_bulk && !uncut_bulk_.empty() && !retry_bulk_.is_running())
    retry_bulk_.start(BulkWindow::kMemory);
  if (may_be_bulk && (is_bulks_turn_ || uncut_.empty())) return &uncut_bulk_.front();
  return uncut_.empty() ? nullptr : &uncut_.front();
}

void RemoteIo::pump() {
  if (mode_ == Mode::diverting) return fail_waiting(false, kDiverted);
  while (mode_ == Mode::running && !account_.has_ended(round_)) {
    Job* job = unsent_.empty() ? next_job() : nullptr;
    if (job == nullptr && unsent_.empty()) return;
    if (job != nullptr) {
      if (const auto result = device_.dialect->result_without_server(*job->io, device_)) {
        if (job->io->kind == IoKind::extents) {
          job->io->extents = job->io->extents.first(1);
          job->io->extents[0] = {.length = job->io->length};
        }
        job->unlink();
        job->error = *result;
        finish_later(end_if_complete(*job));
        continue;
      }
    }
    const auto slot = client_.take_slot(member_);
    if (!slot) return;
    send(job != nullptr ? cut_piece(*job) : take_unsent(), *slot);
  }
}

RemoteIo::Piece& RemoteIo::cut_piece(Job& job) {
  const Io& io = *job.io;
  Piece& piece = pieces_.take();
  piece.job = &job;
  piece.start = job.cut;
  piece.length = job.flushing ? 0 : std::min(io.length - job.cut, longest_piece(io));
  if (job.cut == 0 && !job.flushing) {
    job.flush_after =
        io.fua && modifies(io.kind) && (io.kind != IoKind::write || piece.length < io.length);
  }
  job.cut += piece.length;
  ++job.pieces;
  // The extents of the first piece are answer enough.
  if (job.flushing || job.cut == io.length || io.kind == IoKind::extents) job.unlink();
  return piece;
}

// The server may have come back with smaller slots.
RemoteIo::Piece& RemoteIo::take_unsent() {
  Piece& piece = *unsent_.pop_front();
  const std::uint64_t longest = longest_piece(*piece.job->io);
  if (piece.length <= longest || longest == 0) return piece;
  Piece& rest = pieces_.take();
  rest.job = piece.job;
  rest.start = piece.start + longest;
  rest.length = piece.length - longest;
  ++piece.job->pieces;
  unsent_.push_front(rest);
  piece.length = longest;
  return piece;
}

void RemoteIo::send(Piece& piece, Slot slot) {
  const Job& job = *piece.job;
  const Io& io = *job.io;
  const std::uint64_t offset = io.offset + piece.start;
  IoKind kind = job.flushing ? IoKind::flush : io.kind;
  Bytes data;
  if (moves_data(kind)) {
    data = {io.data + piece.start, piece.length};
  } else if (!job.flushing && writes_zeroes_by_hand(io)) {
    kind = IoKind::write;
    data = zeroes_.bytes().first(std::min<std::size_t>(piece.length, zeroes_.bytes().size()));
  }
  rnbd::IoMessage message{.device = device_.id,
                          .sector = offset / rnbd::kSectorSize,
                          .operation = operation_for(kind),
                          .length = piece.length,
                          .byte_in_sector = static_cast<std::uint16_t>(offset % rnbd::kSectorSize)};
  if (kind == IoKind::flush) {
    message = {.device = device_.id,
               .sector = UINT64_MAX,
               .operation = rnbd::kFlush | rnbd::kSync | rnbd::kFua};
    piece.covered = account_.ledger().before_flush();
  } else if (kind == IoKind::write && io.fua && !job.flush_after) {
    message.operation |= rnbd::kSync | rnbd::kFua;
  } else if (kind == IoKind::zero) {
    message.operation |= (io.no_hole ? rnbd::kNoUnmap : 0) | (io.fast_only ? rnbd::kFastOnly : 0);
  }

  Client& session = client_.session();
  piece.opening = openings_;
  piece.round = round_;
  piece.is_durable = device_.writes_are_durable || (io.fua && !job.flush_after);
  piece.slot = slot;
  piece.call = 0;
  is_bulks_turn_ = job.flushing || !is_bulk(io);
  piece.bulk.reset();
  if (!is_bulks_turn_) piece.bulk = bulk_window_.on_sent(piece.length, client_.loop().now());
  in_flight_.push_back(piece);
  int error = 0;
  if (kind == IoKind::extents) {
    session.release_slot(slot);
    ask_for_extents(piece, message);
  } else {
    const auto done = [this, &piece](int status) { on_answer(piece, status); };
    Consumer consume;
    if (kind == IoKind::read && io.sink != nullptr) {
      consume = [&piece](ConstBytes bytes) { piece.job->io->sink->take(piece.start, bytes); };
    }
    error = modifies(kind)
                ? session.write(slot, wire_bytes(message), data, done)
                : session.read(slot, wire_bytes(message), data, std::move(consume), done);
  }
  if (error != 0) {
    on_returned(piece, error);
    finish_later(end_piece(piece, EIO));
  } else if (job.is_overdue()) {
    expire(piece);
  }
}

// As a management call, whose buffer does not depend on room in the arena.
void RemoteIo::ask_for_extents(Piece& piece, const rnbd::IoMessage& message) {
  const ConstBytes bytes = wire_bytes(message);
  // Not under the export's name: a slow answer must not hold up a close or a reopen.
  piece.call = client_.call(fmt::format("extents of {}", device_.id),
                            {{bytes.begin(), bytes.end()}, kExtensionReplySize},
                            [this, &piece](int status, ConstBytes reply) {
                              Io& io = *piece.job->io;
                              if (status == 0)
                                io.extents = decode_extents(reply, piece.length, io.extents);
                              on_answer(piece, status == 0 && io.extents.empty() ? EPROTO : status);
                            });
}

// For a piece that the server has not carried out, because it has lost the session or closed the
// device. Returns false if it is not such a piece, or may not wait for the reopen.
bool RemoteIo::send_again_later(Piece& piece, int status) {
  if (status == ENOTCONN) end_round_of(piece);
  const bool may_heal = status == ENOTCONN || (status == ECONNRESET && mode_ != Mode::running);
  if (!may_heal || mode_ == Mode::refusing || piece.job->is_overdue() || clock_.is_past_limit()) {
    return false;
  }
  unsent_.push_back(piece);
  pump();
  return true;
}

void RemoteIo::on_returned(const Piece& piece, int status) {
  client_.on_slot_freed(member_);
  if (piece.bulk) bulk_window_.on_ended(*piece.bulk, status == 0, client_.loop().now());
}

void RemoteIo::end_round_of(const Piece& piece) {
  account_.end_round(piece.round);
  if (mode_ == Mode::running && piece.opening == openings_) events_.device_closed();
}

int RemoteIo::settle_flush(const Piece& piece, int status) {
  const Sender sender = piece.job->sender;
  if (sender == Sender::application) return account_.ledger().result_of_users_flush(status);
  // A replay that fails keeps its copies, so nothing is lost yet.
  if (sender == Sender::mapping) account_.ledger().note_own_flush(status);
  return status;
}

// A success from a round that has ended does not count: the first queue may already have told a
// restarted server that nothing is unflushed.
bool RemoteIo::accept_success(const Piece& piece) {
  const Job& job = *piece.job;
  if (!job.flushing && !modifies(job.io->kind)) return true;
  if (account_.has_ended(piece.round)) return false;
  if (job.flushing) {
    account_.ledger().after_flush(piece.covered);
  } else if (!piece.is_durable) {
    account_.ledger().count_write(queue_, piece.length);
  }
  return !account_.has_ended(piece.round);
}

void RemoteIo::on_answer(Piece& piece, int status) {
  on_returned(piece, status);
  if (piece.job->io->kind == IoKind::flush && !is_transports_error(status))
    status = settle_flush(piece, status);
  if (status == 0 && !accept_success(piece)) status = ENOTCONN;
  if (status != 0 && send_again_later(piece, status)) return;
  if (status == ETIMEDOUT && piece.job->is_overdue()) fail_overdue_in_line();
  const bool is_from_transport = is_transports_error(status);
  // The write may still land. Our session fences it before its own next write, but not before those
  // of other queues.
  if (is_from_transport && piece.round != 0 && modifies(piece.job->io->kind)) end_round_of(piece);
  if (status != kNoRoom) {
    account_.failures().note(piece.job->flushing ? IoKind::flush : piece.job->io->kind, status,
                             !is_from_transport, client_.loop().now());
  }
  if (status != 0 && !is_from_transport && events_.disk_failed)
    events_.disk_failed(*piece.job->io, status);
  Io* finished = end_piece(piece, is_from_transport ? EIO : status);
  pump();
  if (finished != nullptr) finished->done(*finished);
}

Io* RemoteIo::end_piece(Piece& piece, int error) {
  Job& job = *piece.job;
  piece.unlink();
  pieces_.give_back(piece);
  --job.pieces;
  if (error != 0) {
    // A request that has failed here must not start afresh elsewhere.
    if (job.error == 0 || job.error == kDiverted) job.error = error;
    job.unlink();
  }
  return end_if_complete(job);
}

Io* RemoteIo::end_if_complete(Job& job) {
  if (job.pieces != 0 || job.is_linked()) return nullptr;
  if (job.error == 0 && std::exchange(job.flush_after, false)) {
    job.flushing = true;
    if (mode_ != Mode::refusing) {
      uncut_.push_front(job);
      return nullptr;
    }
    job.error = EIO;
  }
  job.deadline.unlink();
  jobs_.give_back(job);
  if (job.error == kDiverted) {
    events_.diverted(*job.io, job.deadline.at);
    return nullptr;
  }
  job.io->error = job.error;
  return job.io;
}

void RemoteIo::finish_later(Io* io) {
  if (io != nullptr) completer_.finish_later(*io, io->error);
}

}  // namespace farblk
