#include "storage/local/probes.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#include <algorithm>

#include "core/system.h"
#include "core/text.h"
#include "storage/local/filesystem_id.h"

namespace farblk {
namespace {

constexpr std::uint32_t kSmallestSector = 512;
constexpr std::uint32_t kLargestBlock = 64 << 10;  // The most that NBD can advertise as a minimum.

std::uint32_t sector_size(int device) {
  int size = 0;
  return ioctl(device, BLKSSZGET, &size) == 0 ? size : kSmallestSector;
}

std::optional<std::uint32_t> stated_alignment(int file) {
  struct statx status{};
  if (statx(file, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) != 0 ||
      (status.stx_mask & STATX_DIOALIGN) == 0 || status.stx_dio_offset_align == 0) {
    return std::nullopt;
  }
  return status.stx_dio_offset_align;
}

std::uint32_t direct_alignment(const PinnedFile& target, int file) {
  // Before Linux 6.1 nothing tells, and a trial read of a hole succeeds at any alignment.
  return target.is_device() ? sector_size(file) : stated_alignment(file).value_or(kPageSize);
}

}  // namespace

bool is_in_tmpfs(const PinnedFile& target) {
  struct statfs status{};
  return !target.is_device() && statfs(target.pinned_path().c_str(), &status) == 0 &&
         status.f_type == TMPFS_MAGIC;
}

bool has_reads_that_do_not_wait(int file) {
  std::byte sample{};
  const iovec buffer{&sample, 1};
  // Past the end, so that it touches no disk.
  return preadv2(file, &buffer, 1, INT64_MAX - 1, RWF_NOWAIT) >= 0 || errno != EOPNOTSUPP;
}

Geometry probe_geometry(const PinnedFile& target, int file, bool direct) {
  Geometry geometry;
  geometry.block_size = direct ? direct_alignment(target, file) : 1;
  if (geometry.block_size > kLargestBlock) {
    throw Error(EINVAL, "cannot open " + printable(target.path()),
                "direct I/O on it needs blocks of " + format_size(geometry.block_size),
                "leave out 'direct'");
  }
  const auto physical = static_cast<std::uint32_t>(
      std::min<std::uint64_t>(target.queue_attribute("physical_block_size"), kLargestBlock));
  geometry.preferred_block_size =
      std::max({geometry.preferred_block_size, geometry.block_size, physical});
  geometry.rotational = target.queue_attribute("rotational") != 0;
  return geometry;
}

std::uint32_t probe_unshared_block_size(const PinnedFile& target, int file,
                                        const Geometry& geometry) {
  if (target.is_device() || !filesystem_id(file).starts_with("xfs:") || !stated_alignment(file))
    return geometry.block_size;
  const auto of_device = parse_number(
      read_attribute(whole_disk_folder(target.status().st_dev) + "queue/logical_block_size"));
  return std::min<std::uint64_t>(geometry.block_size, of_device.value_or(geometry.block_size));
}

FileTraits probe_traits(const PinnedFile& target, const Geometry& geometry) {
  const auto sector = static_cast<std::uint32_t>(target.queue_attribute("logical_block_size"));
  const auto page = static_cast<std::uint32_t>(sysconf(_SC_PAGESIZE));
  return {.is_device = target.is_device(),
          .device_zeroes = target.queue_attribute("write_zeroes_max_bytes") != 0,
          .device_unit = geometry.block_size > 1 ? geometry.block_size : std::max(sector, page)};
}

}  // namespace farblk
