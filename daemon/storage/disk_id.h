// What tells one disk from every other, across reboots: promise 4.
#pragma once

#include <string>

#include "daemon/storage/target.h"

namespace farblk {

// Warns if it has to settle for an id that a reboot changes.
std::string derive_disk_id(const Target& target);
// `text`, with a checksum in place of what exceeds kMaxDiskIdSize.
std::string fit_disk_id(std::string text);
std::string boot_id();

}  // namespace farblk
