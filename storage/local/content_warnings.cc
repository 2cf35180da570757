#include "storage/local/content_warnings.h"

#include <algorithm>

#include "core/log.h"

namespace farblk {
namespace {

constexpr std::uint32_t kUsualSector = 512, kLargestSector = 4096;

// A GPT's header is in the second sector, so its place tells which size it was written for.
void warn_about_partitions(const Target& target, std::string_view start, std::uint32_t sector) {
  const auto has_header_at = [&](std::uint32_t offset) {
    return offset < start.size() && start.substr(offset).starts_with("EFI PART");
  };
  if (has_header_at(sector)) return;
  for (std::uint32_t written_for = kUsualSector; written_for <= kLargestSector; written_for *= 2) {
    if (!has_header_at(written_for)) continue;
    log::warning(
        "{0} has a GPT for sectors of {1} bytes but is served with {2}, so clients will not find "
        "its partitions; export it with sector-size={1}",
        target.path(), written_for, sector);
  }
}

}  // namespace

void warn_about_contents(const Target& target, int file, const Geometry& geometry,
                         std::uint32_t sector_size) {
  if (const std::uint64_t rest = geometry.size % kUsualSector; rest != 0 && sector_size == 0) {
    log::warning(
        "the size of {} is not a multiple of 512: NBD clients get all {} bytes, but /dev/nbdX and "
        "Linux's rnbd_client leave out the last {}",
        target.path(), geometry.size, rest);
  }
  const Region buffer(std::max(geometry.preferred_block_size, 2 * kLargestSector));
  const ssize_t count = pread(file, buffer.bytes().data(), buffer.bytes().size(), 0);
  const std::string_view start = text_of(buffer.bytes().first(std::max<ssize_t>(count, 0)));
  if (!target.is_device() && start.starts_with("QFI\xfb")) {
    log::warning(
        "{0} has a qcow2 header but is served raw; to serve its contents, run 'qemu-nbd -t -f "
        "qcow2 -k SOCKET {0}' and export nbd+unix:///?socket=SOCKET",
        target.path());
  }
  warn_about_partitions(
      target, start, sector_size != 0 ? sector_size : std::max(geometry.block_size, kUsualSector));
}

}  // namespace farblk
