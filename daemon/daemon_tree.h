// The daemon's attribute tree.
#pragma once

#include "sysfs-like-config/tree.h"

namespace farblk {

class Daemon;

void list_daemon(tree::Directory& root, Daemon& daemon);

}  // namespace farblk
