// The RDMA connection manager: its events and its addresses.
#pragma once

#include <rdma/rdma_cma.h>

#include <optional>
#include <vector>

#include "core/net/socket.h"
#include "transport/link.h"
#include "transport/rdma/verbs.h"

namespace farblk::rdma {

using CmChannel = Owned<rdma_event_channel, rdma_destroy_event_channel>;
using CmId = Owned<rdma_cm_id, rdma_destroy_id>;

// A copy, because an id can be neither moved nor destroyed while the library's own event is out.
struct CmEvent {
  rdma_cm_event_type type;
  int status;
  rdma_cm_id* id;
  std::vector<std::byte> private_data;
};

CmChannel open_cm_channel(std::string_view action);
CmId make_cm_id(rdma_event_channel* channel, int family);
// librdmacm keeps a device open until it next lists them, and removing a software one waits for it.
void close_removed_devices();
// While a connection is being made, this opens devices and moves queue pairs, and so may wait.
std::optional<CmEvent> next_cm_event(rdma_event_channel* channel);
bool ends_connection(const CmEvent& event);
// For RDMA_OPTION_ID_TOS and RDMA_OPTION_ID_ACK_TIMEOUT. Throws.
void set_cm_option(rdma_cm_id* id, int option, std::uint8_t value);
// What an event means to a connection that did not expect it.
Error error_of(const CmEvent& event);
rdma_conn_param connection_parameters(ConstBytes private_data);

// For the kernel's gid: form. Throws unless `gid` is one.
SocketAddress gid_address(const std::string& gid, std::uint16_t port);
// librdmacm does not write through these pointers, but declares them without const.
inline sockaddr* for_cm(const SocketAddress& address) {
  return const_cast<sockaddr*>(address.get());
}
std::string host_of(const sockaddr* address);
// The addresses and the device.
LinkInfo describe(rdma_cm_id* id);

}  // namespace farblk::rdma
