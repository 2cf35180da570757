#include "storage/managed_storage.h"

#include <algorithm>

namespace farblk {

void add_unequal_blocks(const ManagedStorage& one, const ManagedStorage& other, ByteRange range,
                        std::vector<ByteRange>& unequal) {
  constexpr std::uint64_t kStride = 4 << 20;
  for (std::uint64_t offset = round_down(range.offset, kPageSize); offset < range.end();
       offset += kStride) {
    const std::uint64_t length = std::min(kStride, range.end() - offset);
    const std::string first = one.peek(offset, length);
    const std::string second = other.peek(offset, length);
    for (std::uint64_t at = 0; at < length; at += kPageSize) {
      if (first.size() != length || second.size() != length ||
          first.compare(at, kPageSize, second, at, kPageSize) != 0)
        append_range(unequal, {offset + at, std::min<std::uint64_t>(kPageSize, length - at)});
    }
  }
}

}  // namespace farblk
