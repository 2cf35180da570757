#pragma once

#include <functional>

#include "storage/rbd/connection.h"

namespace farblk::rbd {

// Runs `work`, a snapshot or a resize, which librbd hands to whoever has the image's lock. If that
// is nobody, librbd takes the lock, which must not look like another program's doing. If it is a
// dead gateway, librbd would fence that for an hour only.
//
// It uses a client of its own, so any gateway can ask. The image must have `disk_id`, unless that
// is empty. Throws an Error that begins with `action`.
void run_errand(Address address, const std::string& disk_id, const std::string& action,
                const std::function<void(Connection&)>& work);

}  // namespace farblk::rbd
