#include "client/commands/diagnosing/rdma_checks.h"

#include <fmt/format.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include "core/system.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

using OpenedDevice = std::unique_ptr<ibv_context, int (*)(ibv_context*)>;

// Sorted, with numbers in their order.
std::vector<std::string> names_in(const std::string& folder) {
  std::vector<std::string> names;
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator(folder, absent)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names, {},
                    [](const std::string& name) { return std::pair(name.size(), name); });
  return names;
}

// Null if it cannot be opened.
OpenedDevice open_and_report(const std::string& name, const ReportFinding& report) {
  OpenedDevice opened(nullptr, ibv_close_device);
  int count = 0;
  const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(&count),
                                                                  ibv_free_device_list);
  const std::span<ibv_device*> devices(list.get(), list ? count : 0);
  const auto found = std::ranges::find(devices, name, ibv_get_device_name);
  if (found == devices.end()) {
    report({Verdict::limited, "RDMA", name + " is known to the kernel, but not to libibverbs",
            "install ibverbs-providers, run 'modprobe ib_uverbs', and let a container see "
            "/dev/infiniband"});
    return opened;
  }
  opened.reset(ibv_open_device(*found));
  ibv_device_attr attributes{};
  if (const int code = opened ? ibv_query_device(opened.get(), &attributes) : errno) {
    report({Verdict::limited, "RDMA", fmt::format("{} does not open: {}", name, errno_text(code)),
            fmt::format("let this user read and write /dev/infiniband/{}", (*found)->dev_name)});
  } else if ((*found)->transport_type == IBV_TRANSPORT_IWARP) {
    report({Verdict::limited, "RDMA", name + " is an iWARP device, which farblk cannot use",
            "switch it to RoCE if it has that mode, or use tcp://"});
  } else {
    report({Verdict::ok, "RDMA",
            fmt::format("{} opens: vendor {:#x}, part {:#x}, firmware {}", name,
                        attributes.vendor_id, attributes.vendor_part_id, attributes.fw_ver)});
  }
  return opened;
}

Finding check_mtu(ibv_context* device, const std::string& port, const std::string& name,
                  const std::string& folder) {
  ibv_port_attr attributes{};
  const auto number = static_cast<std::uint8_t>(parse_number(port).value_or(0));
  if (const int code = ibv_query_port(device, number, &attributes)) {
    return {Verdict::limited, "MTU", fmt::format("{}: {}", name, errno_text(code)),
            "see the kernel's log"};
  }
  std::string fact = fmt::format("{}: {} bytes of a possible {}", name,
                                 128 << attributes.active_mtu, 128 << attributes.max_mtu);
  const std::string interface = read_attribute(folder + "/gid_attrs/ndevs/0");
  if (!interface.empty()) {
    fact += fmt::format(", since {} has an MTU of {}", interface,
                        read_attribute("/sys/class/net/" + interface + "/mtu"));
  }
  return {Verdict::ok, "MTU", fact};
}

// Linux shows a port's default only once somebody has made its folder in configfs.
Finding check_traffic_class(const std::string& device, const std::string& port,
                            const std::string& name) {
  const auto tos = parse_number(read_attribute(
      fmt::format("/sys/kernel/config/rdma_cm/{}/ports/{}/default_roce_tos", device, port)));
  const std::string cm_default =
      tos ? fmt::format("{} (DSCP {})", *tos, *tos / 4) : "0 (configfs shows no default_roce_tos)";
  return {Verdict::ok, "traffic class",
          fmt::format("{}: without ?tos=, rdma:// uses {} and verbs:// uses 0", name, cm_default)};
}

void check_rdma_port(const std::string& device, const std::string& port, ibv_context* opened,
                     const ReportFinding& report) {
  const std::string folder = fmt::format("/sys/class/infiniband/{}/ports/{}", device, port);
  const std::string name = fmt::format("{} port {}", device, port);
  const std::string state = read_attribute(folder + "/state");
  const std::string link = read_attribute(folder + "/link_layer");
  if (!state.ends_with("ACTIVE")) {
    report({Verdict::limited, "RDMA", fmt::format("{} is not active ({})", name, state),
            link == "InfiniBand" ? "check the cable, and that a subnet manager runs"
                                 : "check the cable, and run 'ip link set NETDEV up'"});
    return;
  }
  report({Verdict::ok, "RDMA", fmt::format("{} is active ({})", name, link)});
  if (opened != nullptr) report(check_mtu(opened, port, name, folder));
  if (link != "InfiniBand") report(check_traffic_class(device, port, name));
  bool routable = link == "InfiniBand";
  for (const std::string& index : names_in(folder + "/gids")) {
    const std::string gid = read_attribute(fmt::format("{}/gids/{}", folder, index));
    if (gid.empty() || gid.ends_with("0000:0000:0000:0000")) continue;
    routable = routable || !gid.starts_with("fe80");
    const auto attribute = [&](std::string_view kind) {
      return read_attribute(fmt::format("{}/gid_attrs/{}/{}", folder, kind, index));
    };
    report({Verdict::ok, "GID",
            fmt::format("{} index {}: {} {} {}", name, index, gid, attribute("types"),
                        attribute("ndevs"))});
  }
  if (routable) return;
  report({Verdict::limited, "GID", name + " has no GID for an IP address",
          "give its network interface one: 'ip address add ADDRESS/BITS dev NETDEV'"});
}

}  // namespace

void check_rdma(const ReportFinding& report) {
  const auto devices = names_in("/sys/class/infiniband");
  if (devices.empty()) {
    report({Verdict::limited, "RDMA", "no device, so only tcp:// and tls:// work",
            "load the adapter's driver, or make a software one: 'rdma link add rxe0 "
            "type rxe netdev NETDEV'"});
    return;
  }
  for (const std::string& device : devices) {
    const OpenedDevice opened = open_and_report(device, report);
    for (const std::string& port : names_in("/sys/class/infiniband/" + device + "/ports")) {
      check_rdma_port(device, port, opened.get(), report);
    }
  }
  if (access("/dev/infiniband/rdma_cm", R_OK | W_OK) != 0) {
    report({Verdict::limited, "RDMA", "/dev/infiniband/rdma_cm: " + errno_text(errno),
            "install rdma-core and ibverbs-providers, and run 'modprobe rdma_ucm'"});
  }
}

}  // namespace farblk::cli
