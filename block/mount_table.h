#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace farblk {

struct Mount {
  std::uint64_t id = 0;  // As statx() gives it.
  std::string source, folder;
  std::string root;  // The part of its filesystem that it shows.
};

// Those that this process sees. None if they cannot be read.
std::vector<Mount> mount_table();

}  // namespace farblk
