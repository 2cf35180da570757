// Small facts about the machine.
#pragma once

#include <optional>
#include <string>

#include "farblk/types.h"

namespace farblk {

std::string local_hostname();
Uuid random_uuid();
std::uint32_t crc32c(ConstBytes bytes, std::uint32_t previous = 0);

// Whether the process was killed or is exiting. Disk I/O in flight can keep it so for long.
bool is_dying(std::uint64_t process);

// On failure, errno says why: EFBIG for a file over `limit`.
std::optional<std::string> read_file(const std::string& path, std::size_t limit = 16 << 20);

}  // namespace farblk
