#include "storage/local/exclusive_open.h"

#include <fcntl.h>
#include <sys/file.h>

#include <optional>
#include <thread>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/local/loop_users.h"

namespace farblk {
namespace {

// qemu announces its use of an image by shared locks on single bytes.
constexpr off_t kQemuReadsByte = 100;
constexpr off_t kQemuWritesByte = 101;
constexpr off_t kQemuForbidsWritesByte = 201;
// Ours. Unlike flock, this kind of lock belongs to a process, and the kernel tells which.
constexpr off_t kPresenceByte = 300;

// How long a process that was just killed may still look alive.
constexpr std::chrono::seconds kDyingTime{1};
constexpr std::chrono::milliseconds kLockPause{5};

struct flock byte_lock(short type, off_t byte) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
}

// The process id is not positive if the kernel cannot tell it.
std::optional<pid_t> holder_of(int file, off_t byte) {
  struct flock lock = byte_lock(F_WRLCK, byte);
  if (fcntl(file, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_UNLCK) return std::nullopt;
  return lock.l_pid;
}

Error cannot_write(const PinnedFile& target, std::string_view why, std::string_view fix) {
  return {EBUSY, fmt::format("cannot open {} for writing", printable(target.path())), why, fix};
}

Error open_error(const PinnedFile& target, int flags, int code) {
  std::string_view fix;
  if (code == EINVAL && (flags & O_DIRECT) != 0) {
    fix = "its filesystem has no direct I/O, so leave out 'direct'";
  } else if (code == EROFS) {
    fix = "export it with 'ro'";
  } else if (code == EACCES || code == EPERM) {
    fix = "give the daemon's user access to it, or export it with 'ro' if it may only read";
  }
  return {code, "cannot open " + printable(target.path()), {}, fix};
}

struct Obstacle {
  Error error;
  bool may_be_ghost = false;  // Writes of a killed daemon, which are worth a long wait.
};

Obstacle lock_obstacle(const PinnedFile& target, int file) {
  if (const auto pid = holder_of(file, kPresenceByte); pid && !is_dying(*pid)) {
    const std::string process = *pid > 0 ? fmt::format(" (process {})", *pid) : "";
    return {cannot_write(target, fmt::format("it is locked by another farblkd{}", process),
                         "stop that one, or export the disk with 'ro' here")};
  }
  return {cannot_write(target, "it is locked by another program, or by a killed one's last writes",
                       "see 'lslocks', and try again when the lock is gone"),
          true};
}

Obstacle busy_device_obstacle(const PinnedFile& target) {
  const Fd probe = target.open(O_RDONLY);
  // A daemon's locks on single bytes last as long as its hold on the device.
  if (probe && holder_of(probe.get(), kQemuForbidsWritesByte))
    return lock_obstacle(target, probe.get());
  return {cannot_write(target, "it is mounted, or in use by the system or another program",
                       "unmount it ('lsblk' shows its users), or export it with 'ro'")};
}

std::optional<Obstacle> try_to_lock(const PinnedFile& target, int flags, Fd& file) {
  if (!file) file = target.open(O_RDWR | flags | (target.is_device() ? O_EXCL : 0));
  if (!file && errno == EBUSY) return busy_device_obstacle(target);
  if (!file) throw open_error(target, flags, errno);
  // udev ignores a device for as long as anyone has an exclusive flock on it, and O_EXCL does the
  // same job there.
  if (flock(file.get(), (target.is_device() ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0)
    return std::nullopt;
  if (errno != EWOULDBLOCK) throw Error(errno, "cannot lock " + printable(target.path()));
  return lock_obstacle(target, file.get());
}

void keep_qemu_out(const PinnedFile& target, int file) {
  // Ours first, so that of two programs that start together at least one sees the other.
  for (const off_t byte : {kQemuReadsByte, kQemuWritesByte, kQemuForbidsWritesByte}) {
    struct flock lock = byte_lock(F_RDLCK, byte);
    fcntl(file, F_OFD_SETLK, &lock);
  }
  if (holder_of(file, kQemuWritesByte) || holder_of(file, kQemuForbidsWritesByte)) {
    throw cannot_write(target, "it is in use: qemu or a program like it has locked it",
                       "stop that program, or export its NBD socket instead of the image");
  }
}

void refuse_loop_users(const PinnedFile& target) {
  if (const auto loop = find_loop_user(target)) {
    throw cannot_write(
        target, "it is in use by " + loop->describe(),
        "unmount that and detach it with 'losetup -d', or export the disk with 'ro'");
  }
  if (!target.is_device()) return;
  const std::string backing =
      read_attribute(whole_disk_folder(target.status().st_rdev) + "loop/backing_file");
  const Fd file(open(backing.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (file && holder_of(file.get(), kQemuForbidsWritesByte)) {
    throw cannot_write(
        target, fmt::format("its file, {}, is locked by a farblkd or by qemu", printable(backing)),
        "write to the file or to the loop device, not to both");
  }
}

}  // namespace

Fd open_for_reading(const PinnedFile& target, int flags) {
  Fd file = target.open(O_RDONLY | flags);
  if (!file) throw open_error(target, flags, errno);
  if (holder_of(file.get(), kQemuWritesByte)) {
    log::warning(
        "qemu or another farblkd is writing to {}, so readers may see it in an inconsistent state",
        target.path());
  }
  return file;
}

Fd open_for_writing(const PinnedFile& target, int flags, Duration patience) {
  const TimePoint start = std::chrono::steady_clock::now();
  TimePoint last_ghost = start;
  bool announced = false;
  Fd file;
  while (const auto obstacle = try_to_lock(target, flags, file)) {
    const TimePoint now = std::chrono::steady_clock::now();
    if (obstacle->may_be_ghost) last_ghost = now;
    if (now - start >= patience || now - last_ghost >= kDyingTime) throw obstacle->error;
    if (now - start >= kDyingTime && !std::exchange(announced, true)) {
      log::info("waiting for the lock on {}: an earlier writer may not have finished",
                target.path());
    }
    std::this_thread::sleep_for(kLockPause);
  }
  keep_qemu_out(target, file.get());
  refuse_loop_users(target);
  show_presence(file.get());
  return file;
}

Fd try_writing(const PinnedFile& target, int flags) {
  Fd file = target.open(O_RDWR | flags);
  if (!file) throw open_error(target, flags, errno);
  if (!holder_of(file.get(), kPresenceByte)) open_for_writing(target, flags, Duration::zero());
  return file;
}

void show_presence(int file) {
  struct flock lock = byte_lock(F_RDLCK, kPresenceByte);
  fcntl(file, F_SETLK, &lock);
}

}  // namespace farblk
