#include "block/disk_users.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>
#include <functional>

#include "block/mount_table.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

std::string last_part(const std::string& path) { return path.substr(path.rfind('/') + 1); }

bool is_disk_or_partition(std::string_view path, const std::string& name) {
  return path == "/dev/" + name || path.starts_with("/dev/" + name + "p");
}

// Such as "/dev/nbd0p1 is mounted on /mnt".
std::string describe_mount(const std::string& name) {
  for (const Mount& mount : mount_table()) {
    if (is_disk_or_partition(mount.source, name))
      return fmt::format("{} is mounted on {}", mount.source, printable(mount.folder));
  }
  return "";
}

std::string describe_holder(const std::string& name) {
  for (const char* pattern : {"/holders/*", "/*/holders/*"}) {
    const auto holders = paths_matching("/sys/block/" + name + pattern);
    if (holders.empty()) continue;
    return fmt::format("/dev/{} is part of another device, /dev/{}", name, last_part(holders[0]));
  }
  return "";
}

std::string describe_loop_on(const std::string& name) {
  for (const LoopDevice& loop : loop_devices()) {
    if (!is_disk_or_partition(loop.backing_path, name)) continue;
    return fmt::format("{} is in use by {}", printable(loop.backing_path), loop.describe());
  }
  return "";
}

// Reads only the names of open files: looking at the files could wait for the device.
std::string describe_process(const std::function<bool(const std::string& file)>& is_meant,
                             const std::string& left_out = "") {
  for (const std::string& process : paths_matching("/proc/[0-9]*")) {
    if (last_part(process) == left_out) continue;
    for (const std::string& link : paths_matching(process + "/fd/*")) {
      const std::string file = read_link(link);
      if (!is_meant(file)) continue;
      return fmt::format("process {} ({}) has {} open", last_part(process),
                         printable(read_attribute(process + "/comm")), printable(file));
    }
  }
  return "";
}

std::string describe_opener(const std::string& name) {
  return describe_process(
      [&](const std::string& file) { return is_disk_or_partition(file, name); });
}

// qemu and farblkd announce themselves with locks on single bytes.
bool is_locked_by_another(int file) {
  struct flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET};
  return fcntl(file, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK && lock.l_pid != getpid();
}

}  // namespace

std::string LoopDevice::describe() const {
  const std::string mount = describe_mount(name);
  return fmt::format("the loop device /dev/{}{}", name, mount.empty() ? "" : " (" + mount + ")");
}

std::vector<LoopDevice> loop_devices() {
  constexpr std::uint64_t kSysfsSector = 512;
  std::vector<LoopDevice> loops;
  for (const std::string& folder : paths_matching("/sys/block/loop*/loop")) {
    const std::string disk = folder.substr(0, folder.rfind('/'));
    const std::uint64_t begin = parse_number(read_attribute(folder + "/offset")).value_or(0);
    const std::uint64_t sectors = parse_number(read_attribute(disk + "/size")).value_or(0);
    loops.push_back({last_part(disk), read_attribute(folder + "/backing_file"), begin,
                     begin + sectors * kSysfsSector});
  }
  return loops;
}

std::string describe_user_of_disk(const std::string& name) {
  for (const auto describe : {describe_mount, describe_holder, describe_loop_on, describe_opener}) {
    if (std::string user = describe(name); !user.empty()) return user;
  }
  return "";
}

std::string describe_user_of_file(const std::string& path, int file, Readers readers) {
  for (const LoopDevice& loop : loop_devices()) {
    if (loop.backing_path == path) return "it is in use by " + loop.describe();
  }
  const bool is_locked = is_locked_by_another(file);
  if (!is_locked && readers == Readers::ignore) return "";
  const std::string opener = describe_process([&](const std::string& open) { return open == path; },
                                              std::to_string(getpid()));
  return opener.empty() && is_locked ? "another program has locked it" : opener;
}

std::string explain_busy_disk(const std::string& name, const std::string& doubt) {
  if (std::string user = describe_user_of_disk(name); !user.empty()) return user;
  if (!doubt.empty())
    return fmt::format("it is not known whether /dev/{} is in use: {}", name, doubt);
  return fmt::format(
      "/dev/{} is open in a process or in the kernel ('fuser -v' and 'lsblk' may tell which)",
      name);
}

}  // namespace farblk
