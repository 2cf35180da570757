#include "transport/rdma/port.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <ifaddrs.h>

#include <algorithm>

#include "core/system.h"
#include "core/text.h"
#include "protocol/rtrs.h"

namespace farblk::rdma {
namespace {

// A GID is a subnet's prefix and a port's own number, of this size each.
constexpr std::size_t kHalfOfGid = 8;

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
                       .is_roce_v1 = entry.gid_type == IBV_GID_TYPE_ROCE_V1,
                       .needs_global_route = (port.flags & IBV_QPF_GRH_REQUIRED) != 0});
  }
}

// Every GID of every active port; with a name, only of that device.
std::vector<Port> port_choices(const std::string& name) {
  std::vector<Port> choices;
  const DeviceList devices;
  for (ibv_device* entry : devices.all()) {
    if (!name.empty() && name != ibv_get_device_name(entry)) continue;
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

// An InfiniBand interface's hardware address has 20 bytes, and ends with its port's GID.
std::optional<Uuid> infiniband_gid_at(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return std::nullopt;
  const Owned<ifaddrs, freeifaddrs> interfaces(first);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr == nullptr ? AF_UNSPEC : entry->ifa_addr->sa_family;
    if ((family != AF_INET && family != AF_INET6) || host_of(entry->ifa_addr) != address) continue;
    const std::string_view name = split(entry->ifa_name, ':').front();
    std::string digits = read_attribute(fmt::format("/sys/class/net/{}/address", name));
    std::erase(digits, ':');
    const auto bytes = from_hex(digits);
    if (!bytes || bytes->size() != 20) return std::nullopt;
    Uuid gid{};
    std::ranges::copy(std::span(*bytes).last(gid.size()), gid.begin());
    return gid;
  }
  return std::nullopt;
}

// The top bit of a key only tells a full member of the partition from a limited one.
std::uint16_t partition_index(const Device& device, const Port& port, std::uint16_t key) {
  if (key == 0) return 0;
  constexpr std::uint16_t kFullMember = 0x8000;
  for (const int member : {key | kFullMember, key & ~kFullMember}) {
    const int index = ibv_get_pkey_index(device.context(), port.number, htons(member));
    if (index >= 0) return static_cast<std::uint16_t>(index);
  }
  throw Error(ENOENT, fmt::format("cannot use the partition {:#06x}", key),
              fmt::format("port {} of {} is not in it", port.number, port.device),
              fmt::format("/sys/class/infiniband/{}/ports/{}/pkeys has the port's keys",
                          port.device, port.number));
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
  FabricOptions::of(uri);
  for (const char* key : {"port", "gid"}) {
    if (uri.query.contains(key) && !parse_number(uri.value(key))) {
      throw Error(EINVAL, fmt::format("bad address '{}'", uri.to_string()),
                  fmt::format("{} must be a number", key));
    }
  }
}

Port best_port(const std::vector<Port>& all, const Uri& uri, const LocalEnd& local) {
  const std::string action = "cannot use " + uri.to_string();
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
  const auto is_local = [&](const Port& port) {
    if (port.is_ethernet)
      return gid_text(port.gid) == local.address.substr(0, local.address.find('%'));
    return local.infiniband_gid &&
           std::ranges::equal(std::span(port.gid).last(kHalfOfGid),
                              std::span(*local.infiniband_gid).last(kHalfOfGid));
  };
  // A link-local GID is every RoCE port's first, and rarely the one that is routed.
  return *std::ranges::min_element(allowed, {}, [&](const Port& port) {
    return std::tuple(!is_local(port), port.is_roce_v1,
                      port.is_ethernet && gid_text(port.gid).starts_with("fe80:"));
  });
}

Port choose_port(const Uri& uri, const std::string& local_address) {
  std::vector<Port> choices = port_choices(uri.value("dev"));
  if (choices.empty()) choices = port_choices({});  // For the error to list.
  Port port = best_port(choices, uri, {local_address, infiniband_gid_at(local_address)});
  const std::uint32_t most = FabricOptions::of(uri).mtu.value_or(rtrs::kLargestPacket);
  while (bytes_of_mtu(port.mtu) > most) port.mtu = static_cast<ibv_mtu>(port.mtu - 1);
  return port;
}

void check_port(const Uri& uri) {
  const Port port = choose_port(uri, uri.host);
  // On a wildcard address, the port depends on the client.
  const bool is_only_port = uri.query.contains("dev") || gid_text(port.gid) == uri.host;
  if (const auto key = FabricOptions::of(uri).partition_key; key && is_only_port) {
    partition_index(*Device::open(port.device), port, *key);
  }
}

ibv_ah_attr route_to(const verbs_exchange::QueueAddress& remote, const Port& port,
                     const verbs_exchange::Traffic& traffic) {
  const bool is_same_subnet = std::ranges::equal(std::span(port.gid).first(kHalfOfGid),
                                                 std::span(remote.gid).first(kHalfOfGid));
  return {.grh = {.dgid = std::bit_cast<ibv_gid>(remote.gid),
                  .sgid_index = port.gid_index,
                  .hop_limit = 64,
                  .traffic_class = traffic.tos},
          .dlid = remote.lid,
          .sl = traffic.service_level,
          .is_global = port.is_ethernet || remote.lid == 0 || port.needs_global_route ||
                       remote.needs_global_route || !is_same_subnet,
          .port_num = port.number};
}

VerbsEnd open_queue_pairs(Path& path, const Port& port, const verbs_exchange::Traffic& traffic,
                          QueueSizes control, QueueSizes requests) {
  path.use_device(Device::open(port.device), port.number);
  const std::uint16_t partition = partition_index(*path.device, port, traffic.partition_key);
  for (const QueueSizes& sizes : {control, requests}) {
    change_state(path.add_connection(nullptr, sizes),
                 {.qp_state = IBV_QPS_INIT,
                  .qp_access_flags = IBV_ACCESS_REMOTE_WRITE,
                  .pkey_index = partition,
                  .port_num = port.number},
                 IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
  }
  path.connections.front().start_receiving(rtrs::kMaxMessageBytes);
  // At random, so that a late packet for an earlier queue pair of the same number is not taken.
  const std::uint32_t first_packet = crc32c(random_uuid()) & 0xFFFFFF;
  return {port,
          traffic,
          {.lid = port.lid,
           .gid = port.gid,
           .mtu = static_cast<std::uint8_t>(port.mtu),
           .first_packet = first_packet,
           .queue_pairs = {path.connections[0].get()->qp_num, path.connections[1].get()->qp_num},
           .needs_global_route = port.needs_global_route}};
}

void connect_queue_pairs(Path& path, const VerbsEnd& local,
                         const verbs_exchange::QueueAddress& remote) {
  const ibv_ah_attr route = route_to(remote, local.port, local.traffic);
  for (std::size_t i = 0; i < remote.queue_pairs.size(); ++i) {
    change_state(path.connections[i],
                 {.qp_state = IBV_QPS_RTR,
                  .path_mtu = static_cast<ibv_mtu>(std::min(local.address.mtu, remote.mtu)),
                  .rq_psn = remote.first_packet,
                  .dest_qp_num = remote.queue_pairs[i],
                  .ah_attr = route,
                  .min_rnr_timer = kShortRetryPause},
                 IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    change_state(path.connections[i],
                 {.qp_state = IBV_QPS_RTS,
                  .sq_psn = local.address.first_packet,
                  .timeout = local.traffic.ack_timeout,
                  .retry_cnt = 7,
                  .rnr_retry = 7},
                 IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                     IBV_QP_MAX_QP_RD_ATOMIC);
  }
}

}  // namespace farblk::rdma
