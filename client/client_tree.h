// The client's attribute tree. See farblk-tree(7).
#pragma once

#include "sysfs-like-config/tree.h"

namespace farblk {

class Agent;
void list_client(tree::Directory& root, Agent& agent);

}  // namespace farblk
