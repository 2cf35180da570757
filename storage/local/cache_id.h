#pragma once

#include <string>

#include "storage/local/pinned_file.h"

namespace farblk {

// Names the cache that holds the unflushed writes to `file`, which is the target opened. A cache
// lasts as long as its filesystem is mounted, or its device is attached. Where the kernel does not
// tell whether that is so, each call gives another name.
std::string identify_cache(const PinnedFile& target, int file);

}  // namespace farblk
