// The driver removes a device whoever is using it, and does not say who is. So we have to find out.
#pragma once

#include <functional>
#include <string>

namespace farblk::ublk {

// If nobody has the disk (such as "ublkb0") open, runs `act` while nobody can mount it, and returns
// nothing. Otherwise, or in doubt, returns who is using it. It looks for a few seconds at most.
//
// Unless it `may_read` from the disk, it misses a user who has not claimed it as a mount does, and
// whom /proc and /sys do not show.
std::string act_if_unused(const std::string& name, bool may_read, std::function<void()> act);

}  // namespace farblk::ublk
