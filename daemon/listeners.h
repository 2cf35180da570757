// Where the daemon listens: the addresses in its settings, and the sockets that systemd passes in.
#pragma once

#include <vector>

#include "daemon/targets/targets.h"

namespace farblk {

Uri default_listener();  // On loopback.

// With nothing else to listen on, it takes the default. Returns the URIs with the ports that were
// bound, or throws.
std::vector<Uri> start_listening(const Targets& targets, const std::vector<Uri>& wanted);

}  // namespace farblk
