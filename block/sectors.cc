#include "block/sectors.h"

#include <algorithm>
#include <bit>

#include "core/log.h"
#include "core/memory.h"

namespace farblk {

std::uint32_t sector_size(const Geometry& geometry) {
  return std::max(geometry.block_size, kSectorUnit);
}

std::uint64_t size_in_whole_sectors(const Geometry& geometry) {
  return geometry.size - geometry.size % sector_size(geometry);
}

void warn_of_partial_sector(const std::string& mapping_name, const Geometry& geometry) {
  const std::uint64_t rest = geometry.size - size_in_whole_sectors(geometry);
  if (rest == 0) return;
  log::warning(
      "mapping {}: its size, {} bytes, is not a multiple of {}, so the block device leaves out the "
      "last {} bytes; --nbd serves them all",
      mapping_name, geometry.size, sector_size(geometry), rest);
}

std::uint32_t physical_sector_size(const Geometry& geometry) {
  const std::uint32_t preferred = std::bit_floor(geometry.preferred_block_size);
  return std::max(sector_size(geometry), std::min<std::uint32_t>(preferred, kPageSize));
}

}  // namespace farblk
