// farblk doctor: what this machine lacks, and how to get it.
#include <fmt/format.h>
#include <linux/capability.h>
#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "client/commands/commands.h"
#include "client/remote/block_client.h"
#include "core/system.h"
#include "core/text.h"
#include "ublk/control.h"

namespace farblk::cli {
namespace {

enum class Verdict : std::uint8_t { ok, limited, broken };

struct Finding {
  Verdict verdict = Verdict::ok;
  std::string topic, fact, fix;
};

std::string sysfs_text(const std::string& path) {
  return std::string(trim(read_file(path).value_or("")));
}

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

bool has_capability(int capability) {
  const std::string status = read_file("/proc/self/status").value_or("");
  for (const std::string_view line : split(status, '\n')) {
    if (!line.starts_with("CapEff:")) continue;
    return (parse_number(trim(line.substr(7)), 16).value_or(0) >> capability & 1) != 0;
  }
  return false;
}

// Uses the error's own fix if it has one.
Finding finding_from(const Error& error, Verdict verdict, const std::string& topic,
                     const std::string& other_fix) {
  const std::string sentence = error.what();
  const std::size_t fix = sentence.find("; ");
  return {verdict, topic, sentence.substr(0, fix),
          fix == std::string::npos ? other_fix : sentence.substr(fix + 2)};
}

Finding check_io_uring() {
  try {
    Loop::create();
    return {Verdict::ok, "io_uring", "it works"};
  } catch (const Error& error) {
    return finding_from(error, Verdict::broken, "io_uring", "use Linux 5.15 or later");
  }
}

Finding check_ublk() {
  try {
    const bool resizes = (ublk::Control().features() & ublk::kResizes) != 0;
    return {Verdict::ok, "ublk", resizes ? "it works" : "it works, but cannot resize a device"};
  } catch (const Error& error) {
    return finding_from(error, Verdict::limited, "ublk", "use --device auto for NBD");
  }
}

void check_rdma_port(const std::string& device, const std::string& port,
                     std::vector<Finding>& findings) {
  const std::string folder = fmt::format("/sys/class/infiniband/{}/ports/{}", device, port);
  const std::string name = fmt::format("{} port {}", device, port);
  const std::string state = sysfs_text(folder + "/state");
  const std::string link = sysfs_text(folder + "/link_layer");
  if (!state.ends_with("ACTIVE")) {
    findings.push_back({Verdict::limited, "RDMA", fmt::format("{} is not active ({})", name, state),
                        link == "InfiniBand" ? "check the cable, and that a subnet manager runs"
                                             : "check the cable, and run 'ip link set NETDEV up'"});
    return;
  }
  findings.push_back({Verdict::ok, "RDMA", fmt::format("{} is active ({})", name, link)});
  bool routable = link == "InfiniBand";
  for (const std::string& index : names_in(folder + "/gids")) {
    const std::string gid = sysfs_text(fmt::format("{}/gids/{}", folder, index));
    if (gid.empty() || gid.ends_with("0000:0000:0000:0000")) continue;
    routable = routable || !gid.starts_with("fe80");
    const auto attribute = [&](std::string_view kind) {
      return sysfs_text(fmt::format("{}/gid_attrs/{}/{}", folder, kind, index));
    };
    findings.push_back({Verdict::ok, "GID",
                        fmt::format("{} index {}: {} {} {}", name, index, gid, attribute("types"),
                                    attribute("ndevs"))});
  }
  if (routable) return;
  findings.push_back({Verdict::limited, "GID", name + " has no GID for an IP address",
                      "give its network interface one: 'ip address add ADDRESS/BITS dev NETDEV'"});
}

void check_rdma(std::vector<Finding>& findings) {
  const auto devices = names_in("/sys/class/infiniband");
  if (devices.empty()) {
    findings.push_back({Verdict::limited, "RDMA", "no device, so only tcp:// and tls:// work",
                        "load the adapter's driver, or make a software one: 'rdma link add rxe0 "
                        "type rxe netdev NETDEV'"});
    return;
  }
  for (const std::string& device : devices) {
    for (const std::string& port : names_in("/sys/class/infiniband/" + device + "/ports")) {
      check_rdma_port(device, port, findings);
    }
  }
  if (access("/dev/infiniband/rdma_cm", R_OK | W_OK) != 0) {
    findings.push_back({Verdict::limited, "RDMA", "/dev/infiniband/rdma_cm: " + errno_text(errno),
                        "install rdma-core and ibverbs-providers, and run 'modprobe rdma_ucm'"});
  }
}

Finding check_locked_memory() {
  constexpr std::uint64_t kNeeded = BlockClient::kDefaultArenaSize + (8 << 20);
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  if (limit.rlim_cur == RLIM_INFINITY || has_capability(CAP_IPC_LOCK)) {
    return {Verdict::ok, "locked memory", "no limit applies"};
  }
  const std::string fact =
      fmt::format("the limit is {}, and a mapping needs about {} for each RDMA path",
                  format_size(limit.rlim_cur), format_size(kNeeded));
  if (limit.rlim_cur >= kNeeded) return {Verdict::ok, "locked memory", fact};
  return {Verdict::limited, "locked memory", fact,
          "raise memlock in /etc/security/limits.conf, or LimitMEMLOCK= in the unit"};
}

Finding check_nbd_module() {
  if (access("/sys/module/nbd", F_OK) != 0) {
    return {Verdict::limited, "nbd module", "not loaded, and --device auto needs it",
            "run 'modprobe nbd', and name nbd in /etc/modules-load.d/ for the next boot"};
  }
  if (has_capability(CAP_SYS_ADMIN)) return {Verdict::ok, "nbd module", "loaded"};
  return {Verdict::limited, "nbd module", "loaded, but --device needs CAP_SYS_ADMIN",
          "run 'farblk map --device' as root"};
}

Finding check_fuse() {
  if (access("/dev/fuse", R_OK | W_OK) == 0) return {Verdict::ok, "FUSE", "/dev/fuse is usable"};
  return {Verdict::limited, "FUSE", "/dev/fuse is not usable, and 'farblk mount' needs it",
          "install fuse3, and run 'modprobe fuse'"};
}

}  // namespace

int run_doctor(Invocation& call) {
  call.parse(0, 0);
  std::vector<Finding> findings{check_io_uring()};
  check_rdma(findings);
  findings.insert(findings.end(),
                  {check_locked_memory(), check_nbd_module(), check_ublk(), check_fuse()});
  for (const auto& [verdict, topic, fact, fix] : findings) {
    const std::string_view label = verdict == Verdict::ok        ? "ok"
                                   : verdict == Verdict::limited ? "warning"
                                                                 : "FAILED";
    print(fmt::format("{:<9}{:<15}{}\n", label, topic, printable(trim(fact))));
    if (!fix.empty()) print(fmt::format("{:<24}fix: {}\n", "", fix));
  }
  return std::ranges::count(findings, Verdict::broken, &Finding::verdict) == 0 ? 0 : 1;
}

}  // namespace farblk::cli
