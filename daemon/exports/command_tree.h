// The actions behind 'farblk export', 'farblk snapshot' and 'farblk freeze'. See farblk-tree(7).
#pragma once

#include "daemon/exports/exports.h"
#include "sysfs-like-config/tree.h"

namespace farblk {

void list_commands(tree::Directory& out, Exports& exports);

// Both throw.
AddRequest parse_add_request(const std::string& text);
Exports::Growth parse_growth(std::string_view text);

}  // namespace farblk
