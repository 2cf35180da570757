// Calls on image files that both programs make. Each may block.
#pragma once

#include <cstdint>
#include <optional>

#include "core/geometry.h"

namespace farblk {

// Makes `to`, which is empty or has the same size, share all the blocks of `from`. Returns 0 or an
// errno value, which is EOPNOTSUPP on a filesystem without reflinks.
int clone_file(int from, int to);

// The first stretch from `offset` on that is no hole, or nothing. In doubt, all the rest is data.
std::optional<ByteRange> next_data(int file, std::uint64_t offset);

}  // namespace farblk
