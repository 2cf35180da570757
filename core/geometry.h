// The shape of a disk, as both the wire and the block layer describe it.
#pragma once

#include <cstdint>
#include <vector>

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

struct ByteRange {
  std::uint64_t offset = 0, length = 0;

  std::uint64_t end() const { return offset + length; }
  bool operator==(const ByteRange&) const = default;
};

// For a list in order. It joins the last range if the two touch.
inline void append_range(std::vector<ByteRange>& ranges, ByteRange next) {
  if (ranges.empty() || next.offset > ranges.back().end()) return ranges.push_back(next);
  if (next.end() > ranges.back().end()) ranges.back().length = next.end() - ranges.back().offset;
}

// `unit` need not be a power of two.
constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) {
  return value - value % unit;
}
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return round_down(value + unit - 1, unit);
}

struct Extent {
  std::uint64_t length = 0;
  bool hole = false;  // Not allocated.
  bool zero = false;  // Reads as zeroes.
  // For a snapshot that is compared with others: bit N is set if the Nth has the same data here.
  std::uint32_t unchanged = 0;
};

}  // namespace farblk
