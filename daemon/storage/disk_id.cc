#include "daemon/storage/disk_id.h"

#include <fcntl.h>

#include <array>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"
#include "daemon/storage/storage.h"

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

std::string file_id(const std::string& path) {
  struct statx status{};
  if (statx(AT_FDCWD, path.c_str(), 0, STATX_INO | STATX_BTIME, &status) != 0) return {};
  if ((status.stx_mask & STATX_BTIME) != 0) {
    return fmt::format("file:{}:{}.{:09}", status.stx_ino, status.stx_btime.tv_sec,
                       status.stx_btime.tv_nsec);
  }
  const std::string handle = file_handle_text(path);
  return handle.empty() ? "" : fmt::format("file:{}:{}", status.stx_ino, handle);
}

// `folder` leads from the target's sysfs folder to that of the whole disk.
std::string whole_disk_id(const Target& target, const std::string& folder) {
  for (const char* name : {"dm/uuid", "md/uuid", "wwid", "device/wwid", "serial"}) {
    const std::string value = target.device_attribute(folder + name);
    if (!value.empty()) return "device:" + value;
  }
  const std::string backing = file_id(target.device_attribute(folder + "loop/backing_file"));
  if (backing.empty()) return {};
  return fmt::format("loop:{}+{}", backing, target.device_attribute(folder + "loop/offset"));
}

std::string device_id(const Target& target) {
  if (target.device_attribute("partition").empty()) return whole_disk_id(target, "");
  const std::string disk = whole_disk_id(target, "../");
  return disk.empty() ? "" : fmt::format("{}@{}", disk, target.device_attribute("start"));
}

}  // namespace

std::string derive_disk_id(const Target& target) {
  const std::string id = target.is_device() ? device_id(target) : file_id(target.pinned_path());
  if (!id.empty()) return fit_disk_id(id);
  log::warning(
      "{} has nothing that identifies it across a reboot, after which its clients will wait for "
      "'farblk resume'; give the export an id",
      target.path());
  // The kernel counts diskseq up whenever a device number gets another medium.
  return fmt::format("boot:{}:{}:{}{}", boot_id(), target.key(), target.device_attribute("diskseq"),
                     target.device_attribute("../diskseq"));
}

std::string fit_disk_id(std::string text) {
  if (text.size() <= kMaxDiskIdSize) return text;
  const std::string digest = fmt::format("~{:08x}", crc32c(bytes_of(text)));
  text.resize(kMaxDiskIdSize - digest.size());
  return text + digest;
}

std::string boot_id() {
  constexpr const char* kPath = "/proc/sys/kernel/random/boot_id";
  const auto text = read_file(kPath);
  if (!text) throw Error(errno, fmt::format("cannot read {}", kPath), {}, "mount /proc in full");
  return std::string(trim(*text));
}

}  // namespace farblk
