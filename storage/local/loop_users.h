// A loop device takes no lock on its file, so this second writer has to be looked for.
#pragma once

#include <optional>

#include "block/disk_users.h"
#include "storage/local/pinned_file.h"

namespace farblk {

// A loop device on the target, under any of its names; or, if the target is a loop device itself,
// another one on the same part of the same file. It may wait for the storage of any loop device.
std::optional<LoopDevice> find_loop_user(const PinnedFile& target);
// The one of `loops` that has the target under the name that we have. It waits for no storage.
std::optional<LoopDevice> find_loop_user_by_name(const PinnedFile& target,
                                                 const std::vector<LoopDevice>& loops);

}  // namespace farblk
