#include "transport/rdma/port.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>

#include "core/system.h"
#include "core/text.h"
#include "protocol/rtrs.h"

namespace farblk::rdma {
namespace {

using OpenDevice = Owned<ibv_context, ibv_close_device>;

class DeviceList {
 public:
  DeviceList() : list_(ibv_get_device_list(&count_)) {}
  std::span<ibv_device*> all() const { return {list_.get(), list_ ? std::size_t(count_) : 0}; }

 private:
  int count_ = 0;
  Owned<ibv_device*, ibv_free_device_list> list_;
};

std::string gid_text(const Uuid& gid) {
  sockaddr_in6 address{.sin6_family = AF_INET6};
  std::memcpy(&address.sin6_addr, gid.data(), gid.size());
  return host_of(reinterpret_cast<const sockaddr*>(&address));
}

void add_gids(ibv_context* device, std::uint8_t number, std::vector<Port>& choices) {
  ibv_port_attr port{};
  if (ibv_query_port(device, number, &port) != 0 || port.state != IBV_PORT_ACTIVE) return;
  for (int index = 0; index < std::min(port.gid_tbl_len, UINT8_MAX + 1); ++index) {
    ibv_gid_entry entry{};
    if (ibv_query_gid_ex(device, number, index, &entry, 0) != 0) continue;
    choices.push_back({.device = ibv_get_device_name(device->device),
                       .number = number,
                       .gid_index = static_cast<std::uint8_t>(index),
                       .gid = std::bit_cast<Uuid>(entry.gid),
                       .lid = port.lid,
                       .mtu = port.active_mtu,
                       .is_ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET,
                       .is_roce_v1 = entry.gid_type == IBV_GID_TYPE_ROCE_V1});
  }
}

// Every GID of every active port.
std::vector<Port> port_choices() {
  std::vector<Port> choices;
  const DeviceList devices;
  for (ibv_device* entry : devices.all()) {
    const OpenDevice device(ibv_open_device(entry));
    ibv_device_attr attributes{};
    if (!device || ibv_query_device(device.get(), &attributes) != 0) continue;
    for (int number = 1; number <= attributes.phys_port_cnt; ++number) {
      add_gids(device.get(), static_cast<std::uint8_t>(number), choices);
    }
  }
  return choices;
}

std::string list_of(const std::vector<Port>& choices) {
  std::string text;
  for (const Port& port : choices) {
    text += fmt::format("{}dev={}&port={}&gid={} ({}{})", text.empty() ? "" : ", ", port.device,
                        port.number, port.gid_index, gid_text(port.gid),
                        port.is_roce_v1 ? ", RoCE v1" : "");
  }
  return text;
}

OpenDevice open_device(const std::string& name) {
  const DeviceList devices;
  for (ibv_device* entry : devices.all()) {
    if (name == ibv_get_device_name(entry)) {
      return OpenDevice(made(ibv_open_device(entry), "cannot open " + name));
    }
  }
  throw Error(ENODEV, "cannot open " + name);
}

void change_state(QueuePair& connection, ibv_qp_attr attributes, int mask) {
  if (const int code = ibv_modify_qp(connection.get(), &attributes, IBV_QP_STATE | mask)) {
    throw Error(code, "cannot connect the RDMA queue pairs", {},
                "choose ports that reach each other with ?dev=, ?port= and ?gid=");
  }
}

}  // namespace

void check_any_device(std::string_view action) {
  if (DeviceList().all().empty()) throw no_device(action);
}

void check_port_options(const Uri& uri) {
  for (const char* key : {"port", "gid"}) {
    if (uri.query.contains(key) && !parse_number(uri.value(key))) {
      throw Error(EINVAL, fmt::format("bad address '{}'", uri.to_string()),
                  fmt::format("{} must be a number", key));
    }
  }
}

Port choose_port(const Uri& uri, const std::string& local_address) {
  const std::string action = "cannot use " + uri.to_string();
  const std::vector<Port> all = port_choices();
  if (all.empty()) throw no_device(action);
  const auto allows = [&](const char* key, std::uint64_t number) {
    return !uri.query.contains(key) || parse_number(uri.value(key)) == number;
  };
  std::vector<Port> allowed = all;
  std::erase_if(allowed, [&](const Port& port) {
    return (uri.query.contains("dev") && uri.value("dev") != port.device) ||
           !allows("port", port.number) || !allows("gid", port.gid_index);
  });
  if (allowed.empty()) {
    throw Error(ENODEV, action, "no active port matches", "choose from " + list_of(all));
  }
  // A link-local GID is every RoCE port's first, and rarely the one that is routed.
  return *std::ranges::min_element(allowed, {}, [&](const Port& port) {
    const std::string address = gid_text(port.gid);
    return std::tuple(address != local_address.substr(0, local_address.find('%')), port.is_roce_v1,
                      port.is_ethernet && address.starts_with("fe80:"));
  });
}

verbs_exchange::QueueAddress open_queue_pairs(Path& path, const Port& port, QueueSizes control,
                                              QueueSizes requests) {
  path.own_device = open_device(port.device);
  path.use_device(path.own_device.get());
  for (const QueueSizes& sizes : {control, requests}) {
    change_state(path.add_connection(nullptr, sizes),
                 {.qp_state = IBV_QPS_INIT,
                  .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                  .port_num = port.number},
                 IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  }
  path.connections.front().start_receiving(rtrs::kMaxMessageBytes);
  // At random, so that a late packet for an earlier queue pair of the same number is not taken.
  const std::uint32_t first_packet = crc32c(random_uuid()) & 0xFFFFFF;
  return {.lid = port.lid,
          .gid = port.gid,
          .mtu = static_cast<std::uint8_t>(port.mtu),
          .first_packet = first_packet,
          .queue_pairs = {path.connections[0].get()->qp_num, path.connections[1].get()->qp_num}};
}

void connect_queue_pairs(Path& path, const Port& port, const verbs_exchange::QueueAddress& local,
                         const verbs_exchange::QueueAddress& remote) {
  const ibv_ah_attr route{.grh = {.dgid = std::bit_cast<ibv_gid>(remote.gid),
                                  .sgid_index = port.gid_index,
                                  .hop_limit = 64},
                          .dlid = remote.lid,
                          .is_global = port.is_ethernet || remote.lid == 0,
                          .port_num = port.number};
  for (std::size_t i = 0; i < remote.queue_pairs.size(); ++i) {
    change_state(path.connections[i],
                 {.qp_state = IBV_QPS_RTR,
                  .path_mtu = static_cast<ibv_mtu>(std::min(local.mtu, remote.mtu)),
                  .rq_psn = remote.first_packet,
                  .dest_qp_num = remote.queue_pairs[i],
                  .ah_attr = route,
                  .min_rnr_timer = kShortRetryPause},
                 IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    change_state(path.connections[i],
                 {.qp_state = IBV_QPS_RTS,
                  .sq_psn = local.first_packet,
                  .timeout = 17,  // Half a second, as the connection manager sets for RoCE.
                  .retry_cnt = 7,
                  .rnr_retry = 7},
                 IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                     IBV_QP_MAX_QP_RD_ATOMIC);
  }
}

}  // namespace farblk::rdma
