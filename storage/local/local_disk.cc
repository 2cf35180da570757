#include "storage/local/local_disk.h"

namespace farblk {
namespace {

// Copying more than this would hold up the loop's other clients.
constexpr std::uint64_t kMaxCopyAtOnce = 1 << 20;
// Copying this much takes longer than waking a kernel thread.
constexpr std::uint64_t kLargeRead = 512 << 10;

}  // namespace

LocalDisk::Route LocalDisk::route_for(const Io& io) const {
  const bool is_transfer = io.kind == IoKind::read || io.kind == IoKind::write;
  if (!is_transfer && io.kind != IoKind::flush) return Route::slow_lane;
  // The lane looks for a shrink right before it writes.
  const bool writes_last_byte =
      io.kind == IoKind::write && io.offset + io.length == storage_.size().known();
  if (!storage_.is_in_memory()) return writes_last_byte ? Route::slow_lane : Route::ring;
  // In memory, a plain call is cheaper than the kernel thread to which io_uring would hand it.
  if (io.kind == IoKind::flush) return Route::at_once;
  if (io.length > kMaxCopyAtOnce) return Route::slow_lane;
  if (io.kind == IoKind::read) return storage_.ring_reads_inline() ? Route::ring : Route::at_once;
  // The lane may hold the inode's lock, which a write needs.
  return storage_.slow_lane().is_idle() ? Route::at_once : Route::slow_lane;
}

// The loop also has to send what it reads, so it leaves every other large copy to a second CPU.
bool LocalDisk::should_hand_off(const Io& read) {
  if (read.length < kLargeRead || storage_.is_direct()) return false;
  return handed_off_last_ = !handed_off_last_;
}

// One look serves all the writes of a turn.
bool LocalDisk::is_past_the_end(const Io& io) {
  if (std::exchange(size_checked_at_, loop_.now()) != loop_.now())
    storage_.size().look_for_shrink();
  return io.offset + io.length > storage_.size().known();
}

void LocalDisk::submit(Io& io) {
  if (modifies(io.kind) && is_past_the_end(io)) return completer_.finish_later(io, ENOSPC);
  // Nothing of ours can be unflushed, and a filesystem that only reads may not know how to sync.
  if (io.kind == IoKind::flush && geometry().read_only) return completer_.finish_later(io, 0);
  const Route route = route_for(io);
  if (route == Route::at_once) {
    std::uint64_t progress = 0;
    return completer_.finish_later(io, storage_.blocking_file().advance(io, progress));
  }
  Transfer& transfer = transfers_.take(*this);
  transfer.io = &io;
  transfer.progress = 0;
  if (route == Route::ring) {
    transfer.enter_ring();
  } else {
    storage_.slow_lane().submit(transfer);
  }
}

LocalDisk::Transfer::Transfer(LocalDisk& owner)
    : disk(owner), operation(owner.loop_, [this](int result) { on_ring_result(result); }) {
  loop = &owner.loop_;
}

void LocalDisk::Transfer::enter_ring() {
  operation.start([this](io_uring_sqe* entry) {
    const int file = disk.storage_.file();
    const auto rest = static_cast<unsigned>(io->length - progress);
    if (io->kind == IoKind::read) {
      io_uring_prep_read(entry, file, io->data + progress, rest, io->offset + progress);
      if (disk.should_hand_off(*io)) io_uring_sqe_set_flags(entry, IOSQE_ASYNC);
    } else if (io->kind == IoKind::write) {
      io_uring_prep_write(entry, file, io->data + progress, rest, io->offset + progress);
    } else {
      io_uring_prep_fsync(entry, file, IORING_FSYNC_DATASYNC);
    }
  });
}

void LocalDisk::Transfer::on_ring_result(int result) {
  // The ring could not start a kernel thread for it, so it has not run at all.
  if (result == -ECANCELED) return disk.storage_.slow_lane().submit(*this);
  // A sync is never repeated: the second one would not report what the first one lost.
  if (io->kind == IoKind::flush) return finish(-result);
  if (result == -EAGAIN || result == -EINTR) return disk.storage_.slow_lane().submit(*this);
  if (result <= 0) return finish(result == 0 ? EIO : -result);  // At 0, the file has shrunk.
  progress += result;
  if (progress < io->length) return enter_ring();
  finish(0);
}

void LocalDisk::Transfer::finish(int error) {
  Io& finished = *io;
  disk.transfers_.give_back(*this);
  finished.finish(error);
}

}  // namespace farblk
