#pragma once

#include "transport/link.h"

namespace farblk {

// Serves tcp:// and tls://.
Network& tcp_network();

}  // namespace farblk
