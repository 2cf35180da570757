#include "storage/local/local_disk.h"

namespace farblk {
namespace {

// Copying more than this would hold up the loop's other clients.
constexpr std::uint64_t kMaxCopyAtOnce = 1 << 20;
// Copying this much takes longer than waking another thread.
constexpr std::uint64_t kLargeRead = 512 << 10;
// A client's own read-ahead asks for at least this much, perhaps for several files in turn.
constexpr std::uint64_t kStreamingRead = 32 << 10;

}  // namespace

LocalDisk::LocalDisk(UringLoop& loop, LocalStorage& storage, std::shared_ptr<LoopLanes> lanes)
    : loop_(loop),
      storage_(storage),
      completer_(loop),
      memory_ring_(loop, storage.file(),
                   [this](FileJob& job) { on_memory_read(static_cast<Job&>(job)); }),
      lanes_(std::move(lanes)) {}

void LocalDisk::submit(Io& io) {
  if (modifies(io.kind) && is_past_the_end(io)) return completer_.finish_later(io, ENOSPC);
  // Nothing of ours can be unflushed, and a filesystem that only reads may not know how to sync.
  if (io.kind == IoKind::flush && geometry().read_only) return completer_.finish_later(io, 0);
  if (storage_.is_in_memory()) return submit_in_memory(io);

  const bool is_write = io.kind == IoKind::write;
  if (!storage_.is_direct() && is_write) return lanes_->writes.submit(job_for(io));
  if (!storage_.is_direct() && io.kind == IoKind::read) return submit_cached_read(io);
  // A write to the last byte needs a fresh look at the size, which the ring does not take.
  if (io.kind == IoKind::read || (is_write && io.offset + io.length < storage_.size().known())) {
    return lanes_->ring.submit(ring_job_for(io));
  }
  storage_.slow_lane().submit(job_for(io));
}

// In memory, a plain call is cheaper than the kernel thread to which io_uring would hand it.
void LocalDisk::submit_in_memory(Io& io) {
  const bool is_short = io.length <= kMaxCopyAtOnce;
  if (io.kind == IoKind::read && is_short && lend_pages(io)) return completer_.finish_later(io, 0);
  if (io.kind == IoKind::read && is_short && storage_.ring_reads_inline()) {
    return memory_ring_.submit(ring_job_for(io), should_hand_off(io)
                                                     ? FileRing::Manner::on_kernel_thread
                                                     : FileRing::Manner::usual);
  }
  // The slow lane may hold the inode's lock, which a write would have to wait for.
  const bool is_quick = io.kind == IoKind::flush || (io.kind == IoKind::read && is_short) ||
                        (io.kind == IoKind::write && is_short && storage_.slow_lane().is_idle());
  if (!is_quick) return storage_.slow_lane().submit(job_for(io));
  std::uint64_t progress = 0;
  completer_.finish_later(io, storage_.blocking_file().advance(io, progress));
}

// Only pages that are there: through a mapping, a hole would be filled, a page in swap would hold
// up the loop, and one past the end could not be answered with an error any more.
bool LocalDisk::lend_pages(Io& read) {
  const SlowLane& eraser = storage_.slow_lane();
  if (read.mapped == nullptr || !eraser.is_idle() || is_past_the_end(read)) return false;
  if (const auto count = eraser.erasures(); std::exchange(lanes_->erasures_seen, count) != count)
    lanes_->cache.forget();
  const std::uint64_t size = storage_.size().known();
  return lanes_->cache.holds(read, false, size) && lanes_->mapping.lend(read, size);
}

void LocalDisk::submit_cached_read(Io& io) {
  const bool continues_last = std::exchange(last_read_end_, io.offset + io.length) == io.offset;
  const bool is_cached = io.length <= kMaxCopyAtOnce &&
                         lanes_->cache.holds(io, continues_last || io.length >= kStreamingRead,
                                             storage_.size().known());
  // While the device owes us a read it may be stuck, and even a cached page can set off read-ahead.
  const bool read_here = is_cached && lanes_->uncached_reads == 0 && !should_hand_off(io);
  Job& job = ring_job_for(io);
  read_here ? memory_ring_.submit(job, FileRing::Manner::without_waiting)
            : send_to_ring_lane(job, !is_cached);
}

void LocalDisk::on_memory_read(Job& job) {
  const bool has_missed_cache = job.error == EAGAIN && !storage_.is_in_memory();
  has_missed_cache ? send_to_ring_lane(job, true) : job.finish();
}

void LocalDisk::send_to_ring_lane(Job& job, bool is_uncached_read) {
  job.is_uncached_read = is_uncached_read;
  if (is_uncached_read) ++lanes_->uncached_reads;
  lanes_->ring.submit(job);
}

// The loop also has to send what it reads, so it leaves every other large copy to a second CPU.
bool LocalDisk::should_hand_off(const Io& read) {
  if (read.length < kLargeRead) return false;
  return handed_off_last_ = !handed_off_last_;
}

// One look at the size serves all the requests of a turn.
bool LocalDisk::is_past_the_end(const Io& io) {
  if (std::exchange(lanes_->size_checked_at, loop_.now()) != loop_.now())
    storage_.size().look_for_shrink();
  return io.offset + io.length > storage_.size().known();
}

LocalDisk::Job& LocalDisk::job_for(Io& io) {
  Job& job = jobs_.take(*this);
  job.io = &io;
  job.progress = 0;
  return job;
}

LocalDisk::Job& LocalDisk::ring_job_for(Io& io) {
  Job& job = job_for(io);
  job.is_in_ring = true;
  return job;
}

void LocalDisk::Job::run() { disk.storage_.slow_lane().serve(*this); }

void LocalDisk::Job::finish() {
  if (std::exchange(is_in_ring, false) && error == EAGAIN) {
    return disk.storage_.slow_lane().submit(*this);
  }
  if (std::exchange(is_uncached_read, false)) --disk.lanes_->uncached_reads;
  disk.jobs_.give_back(*this);
  io->finish(error);
}

}  // namespace farblk
