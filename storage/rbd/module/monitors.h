// What only the monitors' commands can tell or do.
#pragma once

#include <rados/librados.h>

#include "storage/rbd/library.h"

namespace farblk::rbd {

// Without the protocol that may precede it, and only the first of a list.
std::string plain_address(std::string address);

std::map<std::string, std::time_t> ask_for_blocklist(rados_t cluster);
void ask_to_unblock(rados_t cluster, const std::string& address);
std::optional<PoolSpace> ask_for_space(rados_t cluster, std::int64_t pool);

}  // namespace farblk::rbd
