// The exports/ directory of the daemon's attributes. See farblk-tree(7).
#pragma once

#include "sysfs-like-config/tree.h"

namespace farblk {

class Daemon;

void list_exports(tree::Directory& out, Daemon& daemon);

}  // namespace farblk
