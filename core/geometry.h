// The shape of a disk, as both the wire and the block layer describe it.
#pragma once

#include <cstdint>

namespace farblk {

inline constexpr std::uint32_t kMaxTransfer = 64 << 20;  // The longest read or write.
// The longest that NBD ends are told of, or are expected to take. Some never ask, and send more.
inline constexpr std::uint32_t kUsualMaxTransfer = 32 << 20;

struct Geometry {
  std::uint64_t size = 0;
  std::uint32_t block_size = 1;  // Offsets and lengths must be multiples of it.
  std::uint32_t preferred_block_size = 4096;
  bool read_only = false;
  bool rotational = false;
};

struct Extent {
  std::uint64_t length = 0;
  bool hole = false;  // Not allocated.
  bool zero = false;  // Reads as zeroes.
};

}  // namespace farblk
