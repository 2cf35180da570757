#include "storage/local/file_extents.h"

#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include <algorithm>
#include <optional>
#include <span>

namespace farblk {
namespace {

struct Placement {
  enum class Kind : std::uint8_t {
    zeroes,
    plain,
    // Its address is that of a whole compressed extent, whichever part of that the file uses.
    compressed,
    unknown,
  };

  std::uint64_t end = 0;  // It begins where the one before it ends.
  Kind kind{};
  std::uint64_t address = 0;  // If it is plain, less its offset, since extents split differently.

  bool operator==(const Placement&) const = default;
};

Placement placement_of(const fiemap_extent& extent, std::uint64_t end) {
  using enum Placement::Kind;
  constexpr std::uint32_t kHarmless =
      FIEMAP_EXTENT_LAST | FIEMAP_EXTENT_MERGED | FIEMAP_EXTENT_SHARED;
  switch (extent.fe_flags & ~kHarmless) {
    case 0:
      return {end, plain, extent.fe_physical - extent.fe_logical};
    case FIEMAP_EXTENT_UNWRITTEN:
      return {end, zeroes};
    case FIEMAP_EXTENT_ENCODED:
      return {end, compressed, extent.fe_physical};
    default:
      return {end, unknown};
  }
}

// Without the sync, a block that is dirty in the cache would show its old address.
std::vector<Placement> map_file(int file, ByteRange within) {
  std::vector<Placement> map;
  std::uint64_t position = within.offset;
  const auto note = [&](const fiemap_extent& extent) {
    const std::uint64_t end =
        std::min<std::uint64_t>(extent.fe_logical + extent.fe_length, within.end());
    if (extent.fe_logical > position)
      map.push_back({std::min<std::uint64_t>(extent.fe_logical, end)});
    if (end > position) map.push_back(placement_of(extent, position = end));
    return true;
  };
  if (!visit_extents(file, within, FIEMAP_FLAG_SYNC, note))
    return {{within.end(), Placement::Kind::unknown}};
  if (position < within.end()) map.push_back({within.end()});
  return map;
}

// Other filesystems may give one address to several devices.
bool have_comparable_addresses(int one, int other) {
  struct stat first{};
  struct stat second{};
  struct statfs filesystem{};
  return fstat(one, &first) == 0 && fstat(other, &second) == 0 && first.st_dev == second.st_dev &&
         fstatfs(one, &filesystem) == 0 &&
         (filesystem.f_type == XFS_SUPER_MAGIC || filesystem.f_type == BTRFS_SUPER_MAGIC);
}

ExtentComparison compare_maps(std::span<const Placement> one, std::span<const Placement> other,
                              std::uint64_t position) {
  using enum Placement::Kind;
  ExtentComparison result;
  while (!one.empty() && !other.empty()) {
    const Placement& a = one.front();
    const Placement& b = other.front();
    const ByteRange range{position, std::min(a.end, b.end) - position};
    if (a.kind != b.kind || a.address != b.address || a.kind == unknown) {
      append_range(result.different, range);
    } else if (a.kind == compressed) {
      append_range(result.undecided, range);
    }
    position = range.end();
    if (a.end == position) one = one.subspan(1);
    if (b.end == position) other = other.subspan(1);
  }
  return result;
}

}  // namespace

bool visit_extents(int file, ByteRange range, std::uint32_t flags,
                   const std::function<bool(const fiemap_extent&)>& visit) {
  constexpr std::size_t kExtents = 512;
  std::vector<std::uint64_t> room((sizeof(fiemap) + kExtents * sizeof(fiemap_extent)) / 8);
  auto* map = reinterpret_cast<fiemap*>(room.data());
  for (std::uint64_t start = range.offset; start < range.end();) {
    map->fm_start = start;
    map->fm_length = range.end() - start;
    map->fm_flags = flags;
    map->fm_extent_count = kExtents;
    if (ioctl(file, FS_IOC_FIEMAP, map) != 0) return false;
    if (map->fm_mapped_extents == 0) break;
    for (const fiemap_extent& extent : std::span(map->fm_extents, map->fm_mapped_extents)) {
      if (!visit(extent)) return true;
      start = extent.fe_logical + extent.fe_length;
    }
    if (start <= map->fm_start) return false;
  }
  return true;
}

ExtentComparison compare_extents(int one, int other, ByteRange within) {
  constexpr int kAttempts = 3;
  for (int attempt = 0; attempt < kAttempts && have_comparable_addresses(one, other); ++attempt) {
    const std::vector<Placement> first = map_file(one, within);
    const std::vector<Placement> second = map_file(other, within);
    // A balance or a defragmentation may have given one of its addresses to the other meanwhile.
    if (map_file(one, within) == first) return compare_maps(first, second, within.offset);
  }
  return {.different = {within}};
}

}  // namespace farblk
