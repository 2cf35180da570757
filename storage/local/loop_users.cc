#include "storage/local/loop_users.h"

#include <fcntl.h>
#include <linux/loop.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

#include <algorithm>

#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

// A device's number and 0, or a file's filesystem and inode.
using Identity = std::pair<dev_t, ino_t>;

std::optional<Identity> backing_of(const LoopDevice& loop) {
  struct statx status{};
  if (statx(AT_FDCWD, loop.backing_path.c_str(), AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO,
            &status) == 0) {
    if (S_ISBLK(status.stx_mode))
      return Identity(makedev(status.stx_rdev_major, status.stx_rdev_minor), 0);
    return Identity(makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino);
  }
  // That name is deleted, or belongs to another mount namespace. Asking the device needs
  // privileges.
  loop_info64 info{};
  const Fd device(open(("/dev/" + loop.name).c_str(), O_RDONLY | O_CLOEXEC));
  if (!device || ioctl(device.get(), LOOP_GET_STATUS64, &info) != 0) return std::nullopt;
  return info.lo_rdevice != 0 ? Identity(info.lo_rdevice, 0)
                              : Identity(info.lo_device, info.lo_inode);
}

// The target as a loop device, cut down to the partition if it is one.
std::optional<LoopDevice> as_loop(const PinnedFile& target, const std::vector<LoopDevice>& loops) {
  constexpr std::uint64_t kSysfsSector = 512;
  if (!target.is_device()) return std::nullopt;
  const std::string number = read_attribute(whole_disk_folder(target.status().st_rdev) + "dev");
  for (LoopDevice loop : loops) {
    if (read_attribute("/sys/block/" + loop.name + "/dev") != number) continue;
    loop.begin += parse_number(target.device_attribute("start")).value_or(0) * kSysfsSector;
    loop.end =
        loop.begin + parse_number(target.device_attribute("size")).value_or(0) * kSysfsSector;
    return loop;
  }
  return std::nullopt;
}

}  // namespace

std::optional<LoopDevice> find_loop_user(const PinnedFile& target) {
  const struct stat& status = target.status();
  const Identity own =
      target.is_device() ? Identity(status.st_rdev, 0) : Identity(status.st_dev, status.st_ino);
  const std::vector<LoopDevice> loops = loop_devices();
  const auto own_loop = as_loop(target, loops);
  for (const LoopDevice& loop : loops) {
    const auto backing = backing_of(loop);
    const bool overlaps = own_loop && own_loop->name != loop.name && own_loop->begin < loop.end &&
                          loop.begin < own_loop->end;
    if (backing == own || (backing && overlaps && backing == backing_of(*own_loop))) return loop;
  }
  return std::nullopt;
}

std::optional<LoopDevice> find_loop_user_by_name(const PinnedFile& target,
                                                 const std::vector<LoopDevice>& loops) {
  if (loops.empty()) return std::nullopt;
  const auto found = std::ranges::find(loops, target.current_path(), &LoopDevice::backing_path);
  return found == loops.end() ? std::nullopt : std::optional(*found);
}

}  // namespace farblk
