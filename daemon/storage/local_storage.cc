#include "daemon/storage/local_storage.h"

#include <fcntl.h>
#include <sys/ioctl.h>

#include "core/log.h"
#include "core/text.h"
#include "daemon/storage/disk_id.h"
#include "daemon/storage/exclusive_open.h"
#include "daemon/storage/local_disk.h"
#include "daemon/storage/probes.h"

namespace farblk {

LocalStorage::LocalStorage(Target target, const StorageOptions& options)
    : target_(std::move(target)),
      in_memory_(is_in_tmpfs(target_)),
      direct_(options.direct && !in_memory_),  // There, the cache is all there is.
      file_(open_file(options.read_only, options.patience)),
      id_(options.id.empty() ? derive_disk_id(target_) : options.id),
      boot_id_(boot_id()),
      fixed_geometry_(probe_geometry(target_, file(), direct_)),
      size_(current_size()),
      read_only_(options.read_only),
      ring_reads_inline_(in_memory_ && probe_inline_reads(file())),
      blocking_file_(file(), probe_traits(target_, fixed_geometry_)),
      slow_lane_(blocking_file_) {
  check_size(size_);
  warn_about_contents();
}

Fd LocalStorage::open_file(bool read_only, Duration patience) const {
  // O_NONBLOCK changes nothing for tmpfs, but lets io_uring read it without a kernel thread.
  const int flags = (direct_ ? O_DIRECT : 0) | (in_memory_ ? O_NONBLOCK : 0);
  if (read_only) return open_for_reading(target_, flags);
  if (target_.device_attribute("ro") == "1") {
    throw Error(EROFS, fmt::format("cannot open {} for writing", printable(target_.path())),
                "the device is read-only", "export it with 'ro'");
  }
  return open_for_writing(target_, flags, patience);
}

Geometry LocalStorage::geometry() const {
  Geometry geometry = fixed_geometry_;
  geometry.size = size_.load(std::memory_order_relaxed);
  geometry.read_only = read_only_.load(std::memory_order_acquire);
  return geometry;
}

std::unique_ptr<Disk> LocalStorage::open(EventLoop& loop) {
  return std::make_unique<LocalDisk>(UringLoop::of(loop), *this);
}

std::uint64_t LocalStorage::current_size() const {
  std::uint64_t size = 0;
  struct statx status{};
  // Without syncing, so that a network filesystem that hangs does not take the caller along.
  const int result = target_.is_device() ? ioctl(file(), BLKGETSIZE64, &size)
                                         : statx(file(), "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC,
                                                 STATX_SIZE, &status);
  if (result != 0) throw Error(errno, "cannot find the size of " + printable(target_.path()));
  return target_.is_device() ? size : status.stx_size;
}

void LocalStorage::check_size(std::uint64_t size) const {
  if (size % fixed_geometry_.block_size == 0) return;
  throw Error(
      EINVAL, fmt::format("cannot serve {} with direct I/O", printable(target_.path())),
      fmt::format("a size of {} bytes is not a multiple of {}", size, fixed_geometry_.block_size),
      "leave out 'direct', or round the size up");
}

void LocalStorage::warn_about_contents() const {
  constexpr std::uint64_t kSectorSize = 512;
  if (const std::uint64_t rest = size_ % kSectorSize; rest != 0) {
    log::warning(
        "the size of {} is not a multiple of 512: NBD clients get all {} bytes, but /dev/nbdX and "
        "Linux's rnbd_client leave out the last {}",
        target_.path(), size_.load(), rest);
  }
  const Region start(fixed_geometry_.preferred_block_size);
  if (!target_.is_device() && pread(file(), start.bytes().data(), start.bytes().size(), 0) > 0 &&
      text_of(start.bytes()).starts_with("QFI\xfb")) {
    log::warning(
        "{0} has a qcow2 header but is served raw; to serve its contents, run 'qemu-nbd -t -f "
        "qcow2 -k SOCKET {0}' and export nbd+unix:///?socket=SOCKET",
        target_.path());
  }
}

void LocalStorage::refresh_size() {
  const std::uint64_t size = current_size();
  check_size(size);
  size_ = size;
}

void LocalStorage::grow(std::uint64_t size) {
  const std::string action = "cannot resize " + printable(target_.path());
  const std::uint64_t before = current_size();
  if (size < before) throw Error(EINVAL, action, "shrinking it would destroy data");
  if (size > before) {
    if (target_.is_device()) {
      throw Error(EINVAL, action, "it is a block device", "grow it with its own tools");
    }
    if (read_only_) throw Error(EROFS, action, "it is exported read-only");
    check_size(size);
    if (ftruncate(file(), static_cast<off_t>(size)) != 0) throw Error(errno, action);
  }
  refresh_size();
}

void LocalStorage::make_writable() {
  if (!read_only_) return;
  Fd writable = open_file(false, std::chrono::milliseconds(100));
  // Atomic, and reads in flight keep the old description.
  if (dup3(writable.get(), file(), O_CLOEXEC) < 0) {
    throw Error(errno, "cannot reopen " + printable(target_.path()));
  }
  writable.reset();
  show_presence(file());
  read_only_ = false;
}

}  // namespace farblk
