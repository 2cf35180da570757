#include "storage/local/disk_id.h"

#include <fcntl.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <array>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/local/filesystem_id.h"
#include "storage/storage.h"

namespace farblk {
namespace {

// For filesystems without birth times. It holds the inode's generation, which differs on reuse.
std::string file_handle_text(const std::string& path) {
  alignas(file_handle) std::array<std::byte, sizeof(file_handle) + MAX_HANDLE_SZ> room{};
  auto* handle = reinterpret_cast<file_handle*>(room.data());
  handle->handle_bytes = MAX_HANDLE_SZ;
  int mount = 0;
  if (name_to_handle_at(AT_FDCWD, path.c_str(), handle, &mount, AT_SYMLINK_FOLLOW) != 0) return {};
  return to_hex(ConstBytes(room).subspan(sizeof(file_handle), handle->handle_bytes));
}

// `id_of_file` names what is behind a loop device.
std::string device_id(dev_t device,
                      const std::function<std::string(const std::string&)>& id_of_file) {
  const std::string folder = whole_disk_folder(device);
  const std::string start = read_attribute(sysfs_folder(device) + "start");
  const std::string partition = start.empty() ? "" : "@" + start;
  for (const char* name : {"dm/uuid", "md/uuid", "wwid", "device/wwid", "serial"}) {
    const std::string value = read_attribute(folder + name);
    if (!value.empty()) return fmt::format("device:{}{}", value, partition);
  }
  const std::string backing = id_of_file(read_attribute(folder + "loop/backing_file"));
  if (backing.empty()) return {};
  return fmt::format("loop:{}+{}{}", backing, read_attribute(folder + "loop/offset"), partition);
}

// Empty if nothing lasts across a reboot. `file` is open on `path`. A file may be on a loop device
// on another file, and so on down, for at most `depth` levels.
// NOLINTBEGIN(misc-no-recursion)
std::string lasting_id(const std::string& path, int file, int depth) {
  const auto id_of_backing = [depth](const std::string& backing) {
    const Fd opened(depth > 0 ? open(backing.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1);
    return opened ? lasting_id(backing, opened.get(), depth - 1) : "";
  };
  struct stat status{};
  if (fstat(file, &status) != 0) return {};
  if (S_ISBLK(status.st_mode)) return device_id(status.st_rdev, id_of_backing);
  const std::string inode = inode_id(path);
  const std::string filesystem = filesystem_id(file);
  if (inode.empty() || filesystem.empty()) return {};
  // A snapshot of the device beneath, as LVM makes, has the same filesystem with the same inodes.
  const std::string device = device_id(status.st_dev, id_of_backing);
  const bool is_on_loop = !read_attribute(whole_disk_folder(status.st_dev) + "loop/offset").empty();
  if (is_on_loop && device.empty()) return {};
  return fmt::format("{}@{}{}{}", inode, filesystem, device.empty() ? "" : "@", device);
}
// NOLINTEND(misc-no-recursion)

// For one boot, and one mount or medium.
std::string passing_id(const PinnedFile& target) {
  if (target.is_device()) {
    // The kernel counts diskseq up whenever a device number gets another medium.
    return fmt::format("boot:{}:{}:{}{}", boot_id(), target.key(),
                       target.device_attribute("diskseq"), target.device_attribute("../diskseq"));
  }
  // The next mount may get the same device number, but sysfs makes its folder anew, with an inode
  // number that it has not used before. A mount's own id would differ in each mount namespace.
  const dev_t device = target.status().st_dev;
  struct stat folder{};
  const std::string name = fmt::format("/sys/class/bdi/{}:{}", major(device), minor(device));
  if (stat((name + "-fuseblk").c_str(), &folder) != 0) stat(name.c_str(), &folder);
  return fmt::format("mount:{}:{}:{}:{}:{}", boot_id(), target.key(), folder.st_ino,
                     read_attribute(whole_disk_folder(device) + "diskseq"),
                     inode_id(target.pinned_path()));
}

// As release 0.1.0 had it, without the filesystem.
std::string first_release_id(const PinnedFile& target) {
  std::string id = target.is_device() ? device_id(target.status().st_rdev, inode_id)
                                      : inode_id(target.pinned_path());
  if (!id.empty()) return id;
  return target.is_device() ? passing_id(target)
                            : fmt::format("boot:{}:{}:", boot_id(), target.key());
}

}  // namespace

std::string inode_id(const std::string& path) {
  struct statx status{};
  if (statx(AT_FDCWD, path.c_str(), 0, STATX_INO | STATX_BTIME, &status) != 0) return {};
  if ((status.stx_mask & STATX_BTIME) != 0) {
    return fmt::format("file:{}:{}.{:09}", status.stx_ino, status.stx_btime.tv_sec,
                       status.stx_btime.tv_nsec);
  }
  const std::string handle = file_handle_text(path);
  return handle.empty() ? "" : fmt::format("file:{}:{}", status.stx_ino, handle);
}

DiskIds identify_disk(const PinnedFile& target, int file, const std::string& given_id) {
  constexpr int kDeepestStack = 3;
  const std::string lasting = lasting_id(target.pinned_path(), file, kDeepestStack);
  if (lasting.empty() && given_id.empty()) {
    log::warning(
        "{} has nothing that identifies it across a reboot or a remount, after which its clients "
        "will wait for 'farblk resume'; give the export an id= that no other disk has",
        target.path());
  }
  const std::string derived = fit_disk_id(lasting.empty() ? passing_id(target) : lasting);
  DiskIds ids{given_id.empty() ? derived : given_id, derived, {}, !lasting.empty()};
  if (given_id.empty()) {
    std::string former = fit_disk_id(first_release_id(target));
    if (former != derived) ids.former.push_back(std::move(former));
  } else if (lasting.empty()) {
    // Following the warning should block no mapping. A lasting id is left alone: the operator may
    // be replacing it because another disk has it too.
    ids.former.push_back(derived);
  }
  return ids;
}

bool may_replace_disk(const DiskIds& ids, const std::string& earlier_id, bool has_stable_name) {
  const std::string& id = ids.current;
  if (id != ids.derived || std::ranges::count(ids.former, earlier_id) != 0) return true;
  const auto both_are = [&](std::string_view kind) {
    return id.starts_with(kind) && earlier_id.starts_with(kind);
  };
  if (both_are("boot:")) return has_stable_name;
  if (!both_are("file:")) return both_are("mount:");
  const auto filesystem_in = [](std::string_view text) {
    const auto parts = split(text, '@');
    if (parts.size() < 2) return std::string_view();
    return parts[1].starts_with("tmpfs:") ? "tmpfs" : parts[1];
  };
  return filesystem_in(id) == filesystem_in(earlier_id);
}

std::string boot_id() {
  constexpr const char* kPath = "/proc/sys/kernel/random/boot_id";
  const auto text = read_file(kPath);
  if (!text) throw Error(errno, fmt::format("cannot read {}", kPath), {}, "mount /proc in full");
  return std::string(trim(*text));
}

}  // namespace farblk
