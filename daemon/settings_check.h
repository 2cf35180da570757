// farblkd --check.
#pragma once

#include "daemon/settings.h"

namespace farblk {

// The settings are valid, but admit fewer clients than the daemon that is running with them.
struct LockoutError : Error {
  using Error::Error;
};

// Goes through a start with the code of a real one, and throws what that would. It can run beside
// the daemon: it changes no file, keeps no lock and takes none of the daemon's ports.
void check_settings(const Settings& settings);

}  // namespace farblk
