#pragma once

#include <cstdint>

namespace farblk {

// The values are RNBD's.
enum class AccessMode : std::uint8_t { read_only = 0, read_write = 1, migration = 2 };

}  // namespace farblk
