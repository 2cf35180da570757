#pragma once

#include <optional>

#include "storage/storage.h"

namespace farblk {

// For a regular file. Empty if its filesystem does not tell. May block.
std::optional<Space> measure_file(int file);

}  // namespace farblk
