#include "storage/local/file_space.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>

#include "core/text.h"
#include "storage/local/file_extents.h"
#include "storage/local/filesystem_id.h"

namespace farblk {
namespace {

bool shares_blocks(int file) {
  bool is_shared = false;
  visit_extents(file, {0, INT64_MAX}, 0, [&](const fiemap_extent& extent) {
    is_shared = (extent.fe_flags & FIEMAP_EXTENT_SHARED) != 0;
    return !is_shared;
  });
  return is_shared;
}

}  // namespace

void preallocate(int file, ByteRange range, const std::string& action) {
  // Asked first, since an attempt that fails leaves other disks without room for a moment.
  struct statvfs space{};
  if (fstatvfs(file, &space) == 0 && space.f_blocks != 0 &&
      range.length > space.f_bavail * space.f_frsize) {
    throw Error(ENOSPC, action,
                fmt::format("{} does not fit into the {} that are free", format_size(range.length),
                            format_size(space.f_bavail * space.f_frsize)));
  }
  if (TEMP_FAILURE_RETRY(fallocate(file, FALLOC_FL_KEEP_SIZE, static_cast<off_t>(range.offset),
                                   static_cast<off_t>(range.length))) != 0)
    throw Error(errno, action, "it cannot be preallocated: " + errno_text(errno));
}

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
