#include "storage/local/local_disk.h"

namespace farblk {
namespace {

using Patience = BlockingFile::Patience;

constexpr std::uint64_t kLongestLoan = 1 << 20;  // Sending more would hold up the loop.
constexpr std::uint64_t kMostInQuickSync = 256 << 10;
// So many at once mean that the loop has all it can do, and they share the cost of a hand-over.
constexpr std::size_t kWritesWorthACpu = 16;
constexpr std::chrono::milliseconds kMemoryOfCrowd{100};

}  // namespace

LoopLanes::LoopLanes(SystemLoop& home, LocalStorage& storage)
    : loop(home),
      cached_reads(loop, storage.blocking_file(),
                   storage.is_in_memory() ? Patience::waits : Patience::none,
                   [this](std::size_t, const Pace& pace) { return is_quick_enough(pace); }),
      // The slow lane may hold the inode's lock, which a write would have to wait for.
      writes(loop, storage.blocking_file(), Patience::waits,
             [this, &storage](std::size_t count, const Pace& pace) {
               return count < kWritesWorthACpu && is_quick_enough(pace) &&
                      storage.slow_lane().is_idle();
             }),
      waits(loop, storage.blocking_file(), Patience::waits,
            [this](std::size_t, const Pace& pace) {
              return is_lonely() && is_quick_enough(pace) && !has_much_to_sync;
            }),
      ring(loop, storage.blocking_file(), storage.is_direct()),
      cache(loop, storage.file()),
      mapping(loop, storage.mapper()) {}

LocalDisk::LocalDisk(SystemLoop& loop, LocalStorage& storage, std::shared_ptr<LoopLanes> lanes)
    : loop_(loop), storage_(storage), completer_(loop), lanes_(std::move(lanes)) {}

void LocalDisk::submit(Io& io) {
  if (modifies(io.kind) && is_past_the_end(io)) return completer_.finish_later(io, ENOSPC);
  // Nothing of ours can be unflushed, and a filesystem that only reads may not know how to sync.
  if (io.kind == IoKind::flush && geometry().read_only) return completer_.finish_later(io, 0);
  if (io.kind == IoKind::read && lend_pages(io)) return completer_.finish_later(io, 0);

  Job& job = job_for(io);
  if (io.kind == IoKind::read) return read(job);
  if (io.kind == IoKind::write) return write(job);
  if (io.kind == IoKind::flush) return sync(job);
  storage_.slow_lane().submit(job);
}

LocalDisk::Job& LocalDisk::job_for(Io& io) {
  if (lanes_->open_jobs++ != 0) lanes_->crowded_until = loop_.now() + kMemoryOfCrowd;
  Job& job = jobs_.take(*this);
  job.io = &io;
  job.progress = 0;
  return job;
}

void LocalDisk::read(Job& job) {
  // A pipe cannot be filled without waiting for what is missing, which would hold up the lane.
  Io& io = *job.io;
  if (io.pipe != nullptr && (storage_.is_direct() || is_past_the_end(io) ||
                             !lanes_->cache.holds(io, storage_.size().known())))
    io.pipe = nullptr;
  if (storage_.is_direct()) return send_to_ring(job);
  if (!storage_.can_read_without_waiting()) return read_from_device(job);
  job.fallback = Job::Fallback::device;
  lanes_->cached_reads.submit(job);
}

void LocalDisk::read_from_device(Job& job) {
  const bool is_alone = lanes_->open_jobs == 1 && lanes_->waits.would_call_in_place();
  is_alone ? lanes_->waits.submit(job) : send_to_ring(job);
}

void LocalDisk::write(Job& job) {
  const Io& io = *job.io;
  lanes_->unsynced_bytes += io.length;
  if (!storage_.is_direct()) return lanes_->writes.submit(job);
  // A write to the last byte needs a fresh look at the size, which the ring does not take.
  io.offset + io.length < storage_.size().known() ? send_to_ring(job)
                                                  : storage_.slow_lane().submit(job);
}

void LocalDisk::sync(Job& job) {
  lanes_->has_much_to_sync = std::exchange(lanes_->unsynced_bytes, 0) > kMostInQuickSync;
  lanes_->waits.submit(job);
}

void LocalDisk::send_to_ring(Job& job) {
  job.fallback = Job::Fallback::slow_lane;
  lanes_->ring.submit(job);
}

void LocalDisk::on_ended(Job& job) {
  const Job::Fallback fallback = std::exchange(job.fallback, Job::Fallback::none);
  if (job.error == EAGAIN && fallback == Job::Fallback::device) return read_from_device(job);
  if (job.error == EAGAIN && fallback == Job::Fallback::slow_lane)
    return storage_.slow_lane().submit(job);
  if (job.io->kind == IoKind::flush) lanes_->has_much_to_sync = false;
  --lanes_->open_jobs;
  jobs_.give_back(job);
  job.io->finish(job.error);
}

// Only in tmpfs, since a page of any other file may be dropped before it is sent. And only pages
// that are there: through a mapping, a hole would be filled, a page in swap would hold up the loop,
// and one past the end could not be answered with an error any more.
bool LocalDisk::lend_pages(Io& read) {
  if (!storage_.is_in_memory() || read.mapped == nullptr || read.length > kLongestLoan)
    return false;
  const SlowLane& eraser = storage_.slow_lane();
  if (!eraser.is_idle() || is_past_the_end(read)) return false;
  if (const auto count = eraser.erasures(); std::exchange(lanes_->erasures_seen, count) != count)
    lanes_->cache.forget();
  const std::uint64_t size = storage_.size().known();
  return lanes_->cache.holds(read, size) && lanes_->mapping.lend(read, size);
}

// One look at the size serves all the requests of a turn.
bool LocalDisk::is_past_the_end(const Io& io) {
  if (std::exchange(lanes_->size_checked_at, loop_.now()) != loop_.now())
    storage_.size().look_for_shrink();
  return io.offset + io.length > storage_.size().known();
}

}  // namespace farblk
