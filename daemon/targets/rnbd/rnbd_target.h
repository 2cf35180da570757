// Serves exports to sessions: RNBD and our extensions to it.
#pragma once

#include "daemon/targets/target.h"

namespace farblk {

std::unique_ptr<Target> make_rnbd_target(const TargetSetup& setup);
inline constexpr TargetKind kRnbdTarget{kSessionSchemes, make_rnbd_target};

}  // namespace farblk
