#include "daemon/volume/comparison.h"

#include <algorithm>

#include "block/sectors.h"
#include "core/log.h"

namespace farblk {
namespace {

std::vector<ByteRange> differences(const std::shared_ptr<const ManagedStorage>& snapshot,
                                   const std::shared_ptr<const ManagedStorage>& baseline,
                                   ByteRange within) try {
  if (!snapshot || !baseline) return {within};
  if (snapshot == baseline) return {};
  return snapshot->differences_from(*baseline, within);
} catch (const Error& error) {
  log::warning("{} (so all of that part counts as changed)", error.what());
  return {within};
}

std::vector<ByteRange> in_whole_sectors(std::vector<ByteRange> ranges, std::uint32_t sector,
                                        ByteRange within) {
  std::ranges::sort(ranges, {}, &ByteRange::offset);
  std::vector<ByteRange> joined;
  for (const ByteRange range : ranges) {
    const std::uint64_t begin = std::max(round_down(range.offset, sector), within.offset);
    const std::uint64_t end = std::min(round_up(range.end(), sector), within.end());
    if (begin < end) append_range(joined, {begin, end - begin});
  }
  return joined;
}

}  // namespace

Comparison comparison_of(const Volume& snapshot, const Volume& baseline) {
  return [own = std::weak_ptr(snapshot.storage()), other = std::weak_ptr(baseline.storage()),
          sector = sector_size(snapshot.geometry()),
          common_size =
              std::min(snapshot.geometry().size, baseline.geometry().size)](ByteRange within) {
    const std::uint64_t end = std::clamp(common_size, within.offset, within.end());
    std::vector<ByteRange> ranges;
    if (end > within.offset)
      ranges = differences(own.lock(), other.lock(), {within.offset, end - within.offset});
    if (end < within.end()) ranges.push_back({end, within.end() - end});
    return in_whole_sectors(std::move(ranges), sector, within);
  };
}

}  // namespace farblk
