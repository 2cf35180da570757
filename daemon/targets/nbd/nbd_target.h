// The daemon's own NBD listeners.
#pragma once

#include "daemon/targets/target.h"

namespace farblk {

std::unique_ptr<Target> make_nbd_target(const TargetSetup& setup);
inline constexpr TargetKind kNbdTarget{kNbdSchemes, make_nbd_target};

}  // namespace farblk
