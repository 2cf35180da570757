#pragma once

#include "block/disk.h"
#include "storage/local/target.h"

namespace farblk {

// Logs what would surprise the users of this disk. `sector_size` is the operator's choice, or 0.
void warn_about_contents(const Target& target, int file, const Geometry& geometry,
                         std::uint32_t sector_size);

}  // namespace farblk
