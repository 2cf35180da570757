#pragma once

#include <optional>

#include "storage/storage.h"

namespace farblk {

// For a regular file. Empty if its filesystem does not tell. May block.
std::optional<Space> measure_file(int file);

// Leaves the file's size alone. Throws an Error that begins with `action`.
void preallocate(int file, ByteRange range, const std::string& action);

}  // namespace farblk
