#pragma once

#include "transport/rdma/server_link.h"

namespace farblk::rdma {

// A path of an rdma:// listener whose connections are all up and whose INFO_REQ has arrived.
std::unique_ptr<Incoming> make_cm_incoming(Path::Pointer path, Hello hello, LinkInfo info,
                                           MemoryBudget budget, bool client_invalidates);

}  // namespace farblk::rdma
