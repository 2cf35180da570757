#pragma once

#include "transport/link.h"

namespace farblk {

// Serves rdma:// and verbs://, on loops that are UringLoops. See docs/rdma.md.
Network& rdma_network();

}  // namespace farblk
