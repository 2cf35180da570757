// Where a file's blocks lie, and what that tells about two snapshots. Every call may block.
#pragma once

#include <linux/fiemap.h>

#include <functional>
#include <vector>

#include "core/geometry.h"

namespace farblk {

// Those that touch the range, in order, until `visit` returns false. `flags` are FIEMAP's. Returns
// false if the filesystem does not tell.
bool visit_extents(int file, ByteRange range, std::uint32_t flags,
                   const std::function<bool(const fiemap_extent&)>& visit);

struct ExtentComparison {
  std::vector<ByteRange> different;  // Or perhaps not.
  std::vector<ByteRange> undecided;  // Probably equal, but only their bytes can tell.
};

// For two files that nobody writes to. Where both have the same address at the same offset, they
// have the same data. That holds only for as long as both exist, so no map is ever stored.
ExtentComparison compare_extents(int one, int other, ByteRange within);

}  // namespace farblk
