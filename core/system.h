// Small facts about the machine.
#pragma once

#include <optional>
#include <string>

#include "farblk/types.h"

namespace farblk {

std::string local_hostname();
Uuid random_uuid();
std::uint32_t crc32c(ConstBytes bytes, std::uint32_t previous = 0);

// On failure, errno says why: EFBIG for a file over `limit`.
std::optional<std::string> read_file(const std::string& path, std::size_t limit = 16 << 20);

}  // namespace farblk
