#pragma once

#include <cstdint>
#include <string>

namespace farblk {

// What an export knows of its disk before it opens it: from its record, or from the disk of which
// this one is a copy.
struct DiskPast {
  bool was_exported = false;  // So whatever it holds may be a guest's work.
  std::string disk_id;        // If this is set and does not fit, the rest is of another disk.
  std::uint32_t sector_size = 0;

  bool operator==(const DiskPast&) const = default;
};

}  // namespace farblk
