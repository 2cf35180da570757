// An NVMe/TCP host that batches its system calls, for putting load on any target.
#pragma once

#include <memory>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/net/uri.h"

namespace farblk::nvme {

// Connects to nvme+tcp://HOST[:PORT]/NAME, where NAME is an NQN or one of farblkd's exports. It
// blocks until the first namespace is open, or throws. The result has a LoadQueue for each queue,
// and the controller is shut down when the last has gone.
std::vector<std::unique_ptr<Disk>> connect_load_client(EventLoop& loop, const Uri& uri,
                                                       std::size_t queues,
                                                       std::uint32_t request_size);

}  // namespace farblk::nvme
