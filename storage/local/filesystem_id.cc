#include "storage/local/filesystem_id.h"

#include <fmt/format.h>
#include <linux/btrfs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>

#include "core/text.h"

namespace farblk {
namespace {

constexpr std::uint32_t kZfsMagic = 0x2fc12fc1;

// The argument of XFS_IOC_FSGEOMETRY_V1, which the kernel's public headers lack.
struct XfsGeometry {
  std::array<std::uint32_t, 8> sizes;
  std::array<std::uint64_t, 4> counts;
  Uuid uuid;
  std::array<std::uint32_t, 7> rest;
};

std::string xfs_id(int file) {
  XfsGeometry geometry{};
  if (ioctl(file, _IOR('X', 100, XfsGeometry), &geometry) != 0) return {};
  return "xfs:" + to_hex(geometry.uuid);
}

std::string btrfs_id(int file) {
  btrfs_ioctl_fs_info_args whole{};
  btrfs_ioctl_get_subvol_info_args subvolume{};
  if (ioctl(file, BTRFS_IOC_FS_INFO, &whole) != 0 ||
      ioctl(file, BTRFS_IOC_GET_SUBVOL_INFO, &subvolume) != 0) {
    return {};
  }
  return fmt::format("btrfs:{}:{}", to_hex(std::as_bytes(std::span(whole.fsid))),
                     to_hex(std::as_bytes(std::span(subvolume.uuid))));
}

}  // namespace

std::string btrfs_uuid(int file) {
  const std::string id = filesystem_id(file);
  if (!id.starts_with("btrfs:")) return {};
  std::string uuid(split(id, ':')[1]);
  for (const std::size_t place : {20, 16, 12, 8}) uuid.insert(place, "-");
  return uuid;
}

std::string filesystem_id(int file) {
  struct statfs status{};
  if (fstatfs(file, &status) != 0) return {};
  const std::string fsid = to_hex(std::as_bytes(std::span(&status.f_fsid, 1)));
  switch (static_cast<std::uint32_t>(status.f_type)) {
    case EXT4_SUPER_MAGIC:
      return "ext:" + fsid;
    case kZfsMagic:
      return "zfs:" + fsid;
    case TMPFS_MAGIC:
      return "tmpfs:" + fsid;
    // XFS gives only the device's number as f_fsid, and what btrfs gives depends on the kernel.
    case XFS_SUPER_MAGIC:
      return xfs_id(file);
    case BTRFS_SUPER_MAGIC:
      return btrfs_id(file);
    default:
      return {};
  }
}

}  // namespace farblk
