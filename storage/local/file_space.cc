#include "storage/local/file_space.h"

#include <linux/fiemap.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>

#include "storage/local/filesystem_id.h"

namespace farblk {
namespace {

bool shares_blocks(int file) {
  constexpr std::size_t kExtents = 512;
  std::vector<std::uint64_t> room((sizeof(fiemap) + kExtents * sizeof(fiemap_extent)) / 8);
  auto* map = reinterpret_cast<fiemap*>(room.data());
  for (std::uint64_t start = 0;;) {
    map->fm_start = start;
    map->fm_length = FIEMAP_MAX_OFFSET - start;
    map->fm_extent_count = kExtents;
    if (ioctl(file, FS_IOC_FIEMAP, map) != 0 || map->fm_mapped_extents == 0) return false;
    for (const fiemap_extent& extent : std::span(map->fm_extents, map->fm_mapped_extents)) {
      if ((extent.fe_flags & FIEMAP_EXTENT_SHARED) != 0) return true;
      start = extent.fe_logical + extent.fe_length;
    }
  }
}

}  // namespace

std::optional<Space> measure_file(int file) {
  struct stat status{};
  struct statvfs pool{};
  if (fstat(file, &status) != 0 || fstatvfs(file, &pool) != 0 || pool.f_blocks == 0)
    return std::nullopt;
  const std::string uuid = btrfs_uuid(file);  // Each subvolume has a device number of its own.
  Space space{.pool = uuid.empty() ? std::to_string(status.st_dev) : uuid,
              .allocated = static_cast<std::uint64_t>(status.st_blocks) * S_BLKSIZE,
              .pool_free = pool.f_bavail * pool.f_frsize,
              .pool_size = pool.f_blocks * pool.f_frsize};
  const std::uint64_t size = status.st_size;
  const bool copies_on_write = !uuid.empty() || (space.is_pool_short() && shares_blocks(file));
  space.may_yet_take = copies_on_write ? size : size - std::min(size, space.allocated);
  return space;
}

}  // namespace farblk
