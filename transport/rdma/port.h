// Choosing a device, port and GID, and connecting queue pairs, without the connection manager.
#pragma once

#include "protocol/verbs_exchange.h"
#include "transport/rdma/path.h"

namespace farblk::rdma {

struct Port {
  std::string device;
  std::uint8_t number = 0;
  std::uint8_t gid_index = 0;
  Uuid gid{};
  std::uint16_t lid = 0;
  ibv_mtu mtu = IBV_MTU_256;
  bool is_ethernet = false;
  bool is_roce_v1 = false;
};

void check_any_device(std::string_view action);
// Throws unless the query's port and gid are numbers.
void check_port_options(const Uri& uri);
// By the query's dev, port and gid. Of the GIDs that those allow, it prefers the RoCE v2 one for
// `local_address`. The error for a choice that does not exist lists those that do.
Port choose_port(const Uri& uri, const std::string& local_address);

// Gives the path its device and its two queue pairs, and returns their address.
verbs_exchange::QueueAddress open_queue_pairs(Path& path, const Port& port, QueueSizes control,
                                              QueueSizes requests);
void connect_queue_pairs(Path& path, const Port& port, const verbs_exchange::QueueAddress& local,
                         const verbs_exchange::QueueAddress& remote);

}  // namespace farblk::rdma
