// The daemon's NVMe/TCP listeners.
#pragma once

#include "daemon/targets/target.h"

namespace farblk {

std::unique_ptr<Target> make_nvme_target(const TargetSetup& setup);
inline constexpr TargetKind kNvmeTarget{kNvmeSchemes, make_nvme_target};

}  // namespace farblk
