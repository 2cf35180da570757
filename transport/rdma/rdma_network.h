#pragma once

#include "transport/link.h"

namespace farblk {

// Serves rdma:// and verbs://, on loops that are SystemLoops. See docs/internals/rdma.md.
Network& rdma_network();

}  // namespace farblk
