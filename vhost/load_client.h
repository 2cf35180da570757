// Plays a virtual machine, for putting load on any vhost-user-blk back-end.
#pragma once

#include <memory>
#include <string>

#include "block/disk.h"
#include "core/loop/system_loop.h"

namespace farblk::vhost {

inline constexpr std::uint32_t kDeepestLoad = 1024;

// Blocks until one ring runs, or throws. The disk does read, write and flush, with up to `depth` at
// once, from an arena of `memory_size`. It does not reconnect: once the back-end is lost, all
// fails.
std::unique_ptr<Disk> connect_load_client(SystemLoop& loop, const std::string& socket,
                                          std::uint32_t depth, std::size_t memory_size);

}  // namespace farblk::vhost
