// The actions behind 'farblk export', 'farblk snapshot' and 'farblk freeze'. See farblk-tree(7).
#pragma once

#include "daemon/exports/exports.h"
#include "sysfs-like-config/tree.h"

namespace farblk {

void list_commands(tree::Directory& out, Exports& exports);

AddRequest parse_add_request(const std::string& text);  // Throws.

}  // namespace farblk
