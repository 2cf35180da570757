// An NBD client that batches its system calls, for putting load on any NBD server.
#pragma once

#include <memory>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/net/uri.h"

namespace farblk::nbd {

// Connects to nbd://HOST[:PORT][/EXPORT] or nbd+unix:///[EXPORT]?socket=PATH, blocking until the
// export is open, or throws. The disk does read, write and flush, and fails other requests with
// ENOTSUP. It takes any buffer and does not reconnect: once the server is lost, all I/O fails.
std::unique_ptr<Disk> connect_load_client(EventLoop& loop, const Uri& uri);

}  // namespace farblk::nbd
