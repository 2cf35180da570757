// farblkd --check.
#pragma once

#include "daemon/settings.h"

namespace farblk {

// Goes through a start with the code of a real one, and throws what that would. It can run beside
// the daemon: it changes no file, keeps no lock and takes none of the daemon's ports.
void rehearse_start(const Settings& settings);

}  // namespace farblk
