#include "client/remote/remote_io.h"

#include <algorithm>

namespace farblk {
namespace {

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

}  // namespace

RemoteIo::RemoteIo(BlockClient& client, bool inherits_unflushed_writes,
                   std::function<void()> device_lost)
    : client_(client),
      device_lost_(std::move(device_lost)),
      answered_writes_(inherits_unflushed_writes ? 1 : 0),
      completer_(client.loop()) {}

void RemoteIo::submit(Io& io) {
  if (mode_ == Mode::refusing || client_.is_past_outage_limit()) {
    completer_.finish_later(io, EIO);
    return;
  }
  Job& job = jobs_.take();
  job.io = &io;
  job.cut = 0;
  job.flush_after = false;
  job.flushing = io.kind == IoKind::flush;
  job.error = 0;
  uncut_.push_back(job);
  pump();
}

void RemoteIo::start(const RemoteDevice& device) {
  device_ = device;
  const std::uint32_t slot_size = client_.session().limits().max_io_size;
  if (device.is_kernel && zeroes_.bytes().size() < slot_size) {
    zeroes_ = client_.session().allocate(slot_size);
  }
  mode_ = Mode::running;
  pump();
}

void RemoteIo::refuse() {
  mode_ = Mode::refusing;
  fail_waiting();
}

void RemoteIo::fail_waiting() {
  while (Piece* piece = unsent_.pop_front()) finish_later(end_piece(*piece, EIO));
  while (Job* job = uncut_.pop_front()) {
    job->error = EIO;
    finish_later(end_if_complete(*job));
  }
}

// Some kernel servers report success for WRITE_ZEROES and do nothing, or run it as a read.
bool RemoteIo::writes_zeroes_by_hand(const Io& io) const {
  return io.kind == IoKind::zero && device_.is_kernel;
}

std::uint64_t RemoteIo::longest_piece(const Io& io) const {
  if (io.kind == IoKind::read || io.kind == IoKind::write || writes_zeroes_by_hand(io)) {
    return client_.session().limits().max_io_size;
  }
  return io.kind == IoKind::trim ? device_.max_trim : kMaxRange;
}

// What a kernel server cannot be asked.
std::optional<int> RemoteIo::result_without_server(const Io& io) const {
  if (!device_.is_kernel) return std::nullopt;
  if (io.kind == IoKind::zero && io.fast_only) return ENOTSUP;
  const bool is_optional = io.kind == IoKind::prefetch || io.kind == IoKind::extents ||
                           (io.kind == IoKind::trim && device_.max_trim == 0);
  return is_optional ? std::optional(0) : std::nullopt;
}

void RemoteIo::pump() {
  while (mode_ == Mode::running && (!unsent_.empty() || !uncut_.empty())) {
    if (unsent_.empty()) {
      Job& job = uncut_.front();
      if (const auto result = result_without_server(*job.io)) {
        if (job.io->kind == IoKind::extents) {
          job.io->extents = job.io->extents.first(1);
          job.io->extents[0] = {.length = job.io->length};
        }
        job.unlink();
        job.error = *result;
        finish_later(end_if_complete(job));
        continue;
      }
    }
    const auto slot = client_.take_slot();
    if (!slot) return;
    send(unsent_.empty() ? cut_piece(uncut_.front()) : take_unsent(), *slot);
  }
}

RemoteIo::Piece& RemoteIo::cut_piece(Job& job) {
  const Io& io = *job.io;
  Piece& piece = pieces_.take();
  piece.job = &job;
  piece.start = job.cut;
  piece.first_lost.reset();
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
  rest.first_lost = piece.first_lost;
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
  if (kind == IoKind::read || kind == IoKind::write) {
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
    piece.writes_covered = answered_writes_;
  } else if (kind == IoKind::write && io.fua && !job.flush_after) {
    message.operation |= rnbd::kSync | rnbd::kFua;
  } else if (kind == IoKind::zero) {
    message.operation |= (io.no_hole ? rnbd::kNoUnmap : 0) | (io.fast_only ? rnbd::kFastOnly : 0);
  }

  Client& session = client_.session();
  if (kind == IoKind::extents) {
    session.release_slot(slot);
    ask_for_extents(piece, message);
    return;
  }
  const auto done = [this, &piece](int status) { on_answer(piece, status); };
  const int error = modifies(kind) ? session.write(slot, wire_bytes(message), data, done)
                                   : session.read(slot, wire_bytes(message), data, done);
  if (error != 0) finish_later(end_piece(piece, EIO));
}

// As a management call, whose buffer does not depend on room in the arena.
void RemoteIo::ask_for_extents(Piece& piece, const rnbd::IoMessage& message) {
  client_.call(wire_bytes(message), kExtensionReplySize,
               [this, &piece](int status, ConstBytes reply) {
                 Io& io = *piece.job->io;
                 if (status == 0) io.extents = decode_extents(reply, piece.length, io.extents);
                 on_answer(piece, status == 0 && io.extents.empty() ? EPROTO : status);
               });
}

void RemoteIo::on_answer(Piece& piece, int status) {
  const Job& job = *piece.job;
  // A network that lets sessions connect but carries no data is an outage too.
  const bool is_overdue = piece.first_lost && client_.has_waited_too_long(*piece.first_lost);
  if (status == ECONNRESET && mode_ == Mode::holding && !is_overdue) {
    if (!piece.first_lost) piece.first_lost = client_.loop().now();
    unsent_.push_back(piece);
    return;
  }
  if (status == 0 && job.flushing) {
    flushed_writes_ = std::max(flushed_writes_, piece.writes_covered);
  } else if (status == 0 && modifies(job.io->kind) && (!job.io->fua || job.flush_after)) {
    ++answered_writes_;
  }
  // The transport's reasons mean nothing to a disk's user, and NBD gives ESHUTDOWN a meaning.
  const bool is_from_transport =
      status == ECONNRESET || status == ETIMEDOUT || status == ESHUTDOWN || status == ENOTCONN;
  Io* finished = end_piece(piece, is_from_transport ? EIO : status);
  if (status == ENOTCONN && mode_ == Mode::running) device_lost_();
  if (finished != nullptr) {
    finished->done(*finished);
  } else {
    pump();
  }
}

Io* RemoteIo::end_piece(Piece& piece, int error) {
  Job& job = *piece.job;
  pieces_.give_back(piece);
  --job.pieces;
  if (error != 0) {
    if (job.error == 0) job.error = error;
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
  jobs_.give_back(job);
  job.io->error = job.error;
  return job.io;
}

void RemoteIo::finish_later(Io* io) {
  if (io != nullptr) completer_.finish_later(*io, io->error);
}

}  // namespace farblk
