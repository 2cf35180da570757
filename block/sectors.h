#pragma once

#include <string>

#include "core/geometry.h"

namespace farblk {

// Kernels and virtual machines count in this unit, whatever a disk's sector size is.
inline constexpr std::uint32_t kSectorUnit = 512;

// They know only whole sectors, of at least that size.
std::uint32_t sector_size(const Geometry& geometry);
std::uint64_t size_in_whole_sectors(const Geometry& geometry);
void warn_of_partial_sector(const std::string& mapping_name, const Geometry& geometry);
// The size below which a write is slow: a power of two from the sector size up to a page.
std::uint32_t physical_sector_size(const Geometry& geometry);

}  // namespace farblk
