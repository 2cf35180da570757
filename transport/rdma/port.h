// Choosing a device, port and GID, and connecting queue pairs, without the connection manager.
#pragma once

#include "transport/rdma/fabric_options.h"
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
  bool needs_global_route = false;
};

void check_any_device(std::string_view action);
// Throws unless the query's values are well formed.
void check_port_options(const Uri& uri);

// Where the TCP connection of the exchange leaves this machine.
struct LocalEnd {
  std::string address;
  std::optional<Uuid> infiniband_gid;  // If its interface is IP over InfiniBand.
};
// By the query's dev, port and gid. Of the GIDs that those allow, it prefers that of `local`, and
// RoCE v2. The error for a choice that does not exist lists those that do.
Port best_port(const std::vector<Port>& all, const Uri& uri, const LocalEnd& local);
// The same among this machine's active ports, with the MTU lowered to the query's.
Port choose_port(const Uri& uri, const std::string& local_address);
// Throws if a listener could not use the port and the partition that it names.
void check_port(const Uri& uri);

ibv_ah_attr route_to(const verbs_exchange::QueueAddress& remote, const Port& port,
                     const verbs_exchange::Traffic& traffic);

// One end of a verbs:// path.
struct VerbsEnd {
  Port port;
  verbs_exchange::Traffic traffic;
  verbs_exchange::QueueAddress address;
};
// Gives the path its device and its two queue pairs.
VerbsEnd open_queue_pairs(Path& path, const Port& port, const verbs_exchange::Traffic& traffic,
                          QueueSizes control, QueueSizes requests);
void connect_queue_pairs(Path& path, const VerbsEnd& local,
                         const verbs_exchange::QueueAddress& remote);

}  // namespace farblk::rdma
