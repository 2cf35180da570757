#pragma once

#include <functional>

#include "storage/rbd/connection.h"

namespace farblk::rbd {

// Runs `work`, a snapshot or a resize, which librbd hands to whoever has the image's lock. If that
// is nobody, librbd takes the lock, which must not look like another program's doing. If it is a
// dead gateway, librbd would fence that for an hour only. Throws what the library does.
void run_errand(Connection& connection, const std::function<void()>& work);

}  // namespace farblk::rbd
