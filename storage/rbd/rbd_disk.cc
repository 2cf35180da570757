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
  auto connection = modifies(io.kind) ? access_.writer() : access_.reader();
  if (!connection) return completer_.finish_later(io, modifies(io.kind) ? kNotServedHere : EIO);
  if (io.kind == IoKind::extents) return find_extents(io, std::move(connection));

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
  int error = request.result < 0 ? static_cast<int>(-request.result) : 0;
  const bool is_read = request.kind == Transfer::Kind::read;
  if (error == ESHUTDOWN || error == EROFS) {
    request.connection->is_shut_out = true;
    error = kNotServedHere;
  } else if (error == 0 && is_read && std::cmp_less(request.result, request.range.length)) {
    error = EIO;  // The image has shrunk.
  }
  access_.note_answer(request.kind == Transfer::Kind::write, error);
  List<Io> members;
  members.splice(request.members);
  request.connection.reset();
  requests_.give_back(request);
  while (Io* io = members.pop_front()) io->finish(error == EDQUOT ? ENOSPC : error);
}

void RbdDisk::find_extents(Io& io, std::shared_ptr<Connection> connection) {
  const Range asked{io.offset, io.length};
  offloader_.fetch(
      [connection = std::move(connection), asked]() -> std::vector<Range> {
        const Image::Facts& facts = connection->facts;
        if (!facts.knows_its_holes) return {asked};
        // Some releases of librbd give wrong offsets unless the range starts with an object.
        const std::uint64_t lead = asked.offset % facts.object_size;
        return connection->image->used_ranges({asked.offset - lead, asked.length + lead});
      },
      [&io, asked](const std::vector<Range>& used, const Error* error) {
        fill_extents(io, error == nullptr ? used : std::vector{asked});  // Data is always true.
        io.finish(0);
      });
}

}  // namespace farblk::rbd
