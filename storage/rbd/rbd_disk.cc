#include "storage/rbd/rbd_disk.h"

#include <algorithm>

namespace farblk::rbd {
namespace {

constexpr std::uint64_t kSmallestToJoin = 64 << 10, kLongestRun = 1 << 20;

Transfer::Kind transfer_for(const Io& io) {
  if (io.kind == IoKind::read) return Transfer::Kind::read;
  if (io.kind == IoKind::write) return Transfer::Kind::write;
  if (io.kind == IoKind::trim) return Transfer::Kind::discard;
  return io.no_hole ? Transfer::Kind::zero_in_full : Transfer::Kind::zero;
}

// What is missing from an object is always its end.
bool has_zero_at_end_of_a_stripe(const Io& read, std::uint64_t stripe_unit) {
  for (std::uint64_t end = 0; end < read.length;) {
    end = std::min(end + stripe_unit - (read.offset + end) % stripe_unit, read.length);
    if (read.data[end - 1] == std::byte{0}) return true;
  }
  return false;
}

void fill_extents(Io& io, std::vector<Range> used) {
  std::ranges::sort(used, {}, &Range::offset);
  const std::uint64_t end = io.offset + io.length;
  std::uint64_t position = io.offset;
  std::size_t count = 0;
  const auto extend_to = [&](std::uint64_t limit, bool is_hole) {
    limit = std::min(limit, end);
    if (limit <= position) return true;
    if (count == 0 || io.extents[count - 1].hole != is_hole) {
      if (count == io.extents.size()) return false;
      io.extents[count++] = {.hole = is_hole, .zero = is_hole};
    }
    io.extents[count - 1].length += limit - std::exchange(position, limit);
    return true;
  };
  const auto fits_in = [&](const Range& range) {
    return extend_to(range.offset, true) && extend_to(range.offset + range.length, false);
  };
  if (std::ranges::all_of(used, fits_in)) extend_to(end, true);
  io.extents = io.extents.first(count);
}

}  // namespace

RbdDisk::RbdDisk(EventLoop& loop, const Storage& storage, ImageAccess& access,
                 std::shared_ptr<Helpers> helpers)
    : storage_(storage),
      access_(access),
      send_run_(loop, [this] { send_run(); }),
      ended_(loop, [this](Request& request) { on_ended(request); }),
      completer_(loop),
      offloader_(loop, std::move(helpers)) {}

void RbdDisk::submit(Io& io) {
  // Ceph answers a write only once it is durable, so a flush has nothing left to do.
  if (io.kind == IoKind::flush || io.kind == IoKind::prefetch)
    return completer_.finish_later(io, 0);
  if (io.kind == IoKind::zero && io.fast_only && io.no_hole)
    return completer_.finish_later(io, ENOTSUP);
  if (io.kind == IoKind::extents) return find_extents(io);
  auto connection = modifies(io.kind) ? access_.writer() : access_.for_reading();
  if (!connection) return completer_.finish_later(io, modifies(io.kind) ? kNotServedHere : EIO);

  if (!continues_run(io) || run_->connection != connection) {
    send_run();
    run_ = &requests_.take();
    run_->kind = transfer_for(io);
    run_->range = {io.offset, 0};
    run_->data.clear();
    run_->connection = std::move(connection);
  }
  run_->range.length += io.length;
  run_->data.push_back({io.data, io.length});
  run_->members.push_back(io);
  const bool may_grow =
      moves_data(io.kind) && io.length >= kSmallestToJoin && run_->range.length < kLongestRun;
  may_grow ? send_run_.schedule_next_turn() : send_run();
}

bool RbdDisk::continues_run(const Io& io) const {
  return run_ != nullptr && run_->kind == transfer_for(io) &&
         run_->range.offset + run_->range.length == io.offset;
}

void RbdDisk::send_run() {
  Request* request = std::exchange(run_, nullptr);
  if (request == nullptr) return;
  request->disk = this;
  request->ended = [](Transfer& transfer, std::int64_t result) {
    auto& ended = static_cast<Request&>(transfer);
    ended.result = result;
    ended.disk->ended_.send(ended);
  };
  request->connection->image->submit(*request);
}

void RbdDisk::on_ended(Request& request) {
  access_.note_answer();
  const int error = request.result < 0 ? static_cast<int>(-request.result) : 0;
  const bool is_read = request.kind == Transfer::Kind::read;
  if (error == ESHUTDOWN || error == EROFS) {
    request.connection->is_shut_out = true;
    return is_read && request.connection->is_writable ? repeat(request)
                                                      : finish(request, kNotServedHere);
  }
  if (!is_read) return finish(request, error);
  // A short read means that the image has shrunk.
  if (std::cmp_less(request.result, request.range.length)) return finish(request, EIO);
  if (!is_in_doubt(request)) return finish(request, 0);
  in_doubt_.push_back(request);
  confirm_reads();
}

bool RbdDisk::is_in_doubt(Request& read) const {
  const Connection& used = *read.connection;
  // A clone's holes show its parent. And while a lost term winds down, its writers are still there.
  if (!used.is_writable && (used.facts.has_parent || access_.writer())) return true;
  for (const Io& io : read.members) {
    if (has_zero_at_end_of_a_stripe(io, used.facts.stripe_unit)) return true;
  }
  return false;
}

// One question to Ceph serves all the reads that have ended before it is asked.
void RbdDisk::confirm_reads() {
  if (in_doubt_.empty() || !being_confirmed_.empty()) return;
  const std::shared_ptr<Connection> used = in_doubt_.front().connection;
  while (!in_doubt_.empty() && in_doubt_.front().connection == used)
    being_confirmed_.push_back(*in_doubt_.pop_front());
  offloader_.fetch([&access = access_, used] { return access.confirm_reads(*used); },
                   [this](bool is_confirmed, const Error* error) {
                     List<Request> reads;
                     reads.splice(being_confirmed_);
                     confirm_reads();
                     while (Request* read = reads.pop_front()) settle(*read, is_confirmed, error);
                   });
}

void RbdDisk::settle(Request& read, bool is_confirmed, const Error* error) {
  if (error != nullptr) {
    const bool is_for_another = error->code() == kNotServedHere || error->code() == ESHUTDOWN;
    return finish(read, is_for_another ? kNotServedHere : EIO);
  }
  if (!is_confirmed) return repeat(read);
  finish(read, fits(read.range.offset, read.range.length, access_.size()) ? 0 : EIO);
}

void RbdDisk::repeat(Request& read) {
  read.connection = access_.for_reading();
  read.connection ? read.connection->image->submit(read) : finish(read, EIO);
}

void RbdDisk::finish(Request& request, int error) {
  List<Io> members;
  members.splice(request.members);
  request.connection.reset();
  requests_.give_back(request);
  while (Io* io = members.pop_front()) io->finish(error);
}

void RbdDisk::find_extents(Io& io) {
  const Range asked{io.offset, io.length};
  offloader_.fetch(
      [&access = access_, asked]() -> std::vector<Range> {
        access.follow_image();
        const auto connection = access.reader();
        if (!connection || !connection->facts.knows_its_holes) return {asked};
        // Some releases of librbd give wrong offsets unless the range starts with an object.
        const std::uint64_t lead = asked.offset % connection->facts.object_size;
        auto used = connection->image->used_ranges({asked.offset - lead, asked.length + lead});
        return access.confirm_reads(*connection) ? used : std::vector{asked};
      },
      [&io, asked](const std::vector<Range>& used, const Error* error) {
        fill_extents(io, error == nullptr ? used : std::vector{asked});  // Data is always true.
        io.finish(0);
      });
}

}  // namespace farblk::rbd
