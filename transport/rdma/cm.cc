#include "transport/rdma/cm.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <infiniband/ib.h>

#include "core/text.h"

namespace farblk::rdma {

CmChannel open_cm_channel(std::string_view action) {
  CmChannel channel(rdma_create_event_channel());
  if (!channel && (errno == ENODEV || errno == ENOENT || errno == ENOSYS)) throw no_device(action);
  make_nonblocking(made(channel.get(), action)->fd);
  return channel;
}

CmId make_cm_id(rdma_event_channel* channel, int family) {
  rdma_cm_id* id = nullptr;
  if (rdma_create_id(channel, &id, nullptr, family == AF_IB ? RDMA_PS_IB : RDMA_PS_TCP) != 0) {
    throw Error(errno, "cannot create an RDMA connection");
  }
  return CmId(id);
}

void close_removed_devices() {
  if (ibv_context** devices = rdma_get_devices(nullptr)) rdma_free_devices(devices);
}

std::optional<CmEvent> next_cm_event(rdma_event_channel* channel) {
  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(channel, &event) != 0) return std::nullopt;
  const Owned<rdma_cm_event, rdma_ack_cm_event> acknowledge(event);
  const auto* data = static_cast<const std::byte*>(event->param.conn.private_data);
  const std::size_t size = data == nullptr ? 0 : event->param.conn.private_data_len;
  return CmEvent{event->event, event->status, event->id, {data, data + size}};
}

bool ends_connection(const CmEvent& event) {
  return event.type == RDMA_CM_EVENT_DISCONNECTED || event.type == RDMA_CM_EVENT_DEVICE_REMOVAL;
}

void set_cm_option(rdma_cm_id* id, int option, std::uint8_t value) {
  if (rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value) != 0) {
    throw Error(errno, "cannot set an RDMA connection's tos or ack-timeout");
  }
}

Error error_of(const CmEvent& event) {
  switch (event.type) {
    case RDMA_CM_EVENT_DISCONNECTED:
      return closed_by_peer();
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      return {ENODEV, kConnectionEnded, "its device was removed"};
    case RDMA_CM_EVENT_ADDR_CHANGE:
      return {ENETRESET, kConnectionEnded, "its address moved to another device"};
    case RDMA_CM_EVENT_UNREACHABLE:
      return {EHOSTUNREACH, kConnectionEnded, "the peer does not answer"};
    default:
      return {ECONNABORTED, kConnectionEnded,
              fmt::format("{}, status {}", rdma_event_str(event.type), event.status)};
  }
}

rdma_conn_param connection_parameters(ConstBytes private_data) {
  return {.private_data = private_data.data(),
          .private_data_len = static_cast<std::uint8_t>(private_data.size()),
          .retry_count = 7,
          .rnr_retry_count = 7};  // For ever: a busy peer is not a dead one.
}

SocketAddress gid_address(const std::string& gid, std::uint16_t port) {
  sockaddr_ib address{.sib_family = AF_IB,
                      .sib_pkey = UINT16_MAX,
                      .sib_sid = htobe64(RDMA_IB_PS_IB | port),
                      .sib_sid_mask = port == 0 ? htobe64(RDMA_IB_IP_PS_MASK) : UINT64_MAX};
  if (inet_pton(AF_INET6, gid.c_str(), &address.sib_addr) != 1) {
    throw Error(EINVAL, fmt::format("bad GID '{}'", printable(gid)),
                "it is not written like an IPv6 address", "'ibv_devinfo -v' lists a port's GIDs");
  }
  return {reinterpret_cast<const sockaddr*>(&address), sizeof address};
}

std::string host_of(const sockaddr* address) {
  if (address->sa_family != AF_IB) return SocketAddress(address, sizeof(sockaddr_in6)).host();
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, &reinterpret_cast<const sockaddr_ib*>(address)->sib_addr, text.data(),
            text.size());
  return std::string("gid:") + text.data();
}

LinkInfo describe(rdma_cm_id* id) {
  return {.local_address = host_of(rdma_get_local_addr(id)),
          .peer_address = host_of(rdma_get_peer_addr(id)),
          .device = ibv_get_device_name(id->verbs->device),
          .device_port = id->port_num};
}

}  // namespace farblk::rdma
