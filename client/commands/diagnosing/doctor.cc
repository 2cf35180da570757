// farblk doctor: what this machine or a path lacks, and how to get it.
#include <fmt/format.h>
#include <linux/capability.h>
#include <sys/resource.h>

#include "client/commands/commands.h"
#include "client/commands/diagnosing/path_trial.h"
#include "client/commands/diagnosing/rdma_checks.h"
#include "client/commands/session_options.h"
#include "client/remote/block_client.h"
#include "core/system.h"
#include "core/text.h"
#include "ublk/control.h"

namespace farblk::cli {
namespace {

bool has_capability(int capability) {
  const std::string status = read_file("/proc/self/status").value_or("");
  for (const std::string_view line : split(status, '\n')) {
    if (!line.starts_with("CapEff:")) continue;
    return (parse_number(trim(line.substr(7)), 16).value_or(0) >> capability & 1) != 0;
  }
  return false;
}

Finding check_io_uring() {
  try {
    Loop::create();
    return {Verdict::ok, "io_uring", "it works"};
  } catch (const Error& error) {
    return finding_from(error.what(), Verdict::broken, "io_uring", "use Linux 5.15 or later");
  }
}

Finding check_ublk() {
  try {
    const bool resizes = (ublk::Control().features() & ublk::kResizes) != 0;
    return {Verdict::ok, "ublk", resizes ? "it works" : "it works, but cannot resize a device"};
  } catch (const Error& error) {
    return finding_from(error.what(), Verdict::limited, "ublk", "use --device auto for NBD");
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
  ClientOptions session;
  std::chrono::milliseconds load_time{3000};
  add_path_options(call.options(), session);
  call.options().value("seconds", "N", "how long to load each path (default 3)",
                       [&](const std::string& text) { load_time = to_timeout(text); });
  add_session_options(call.options(), session);
  call.parse(0, 0);

  bool has_failed = false;
  const auto report = [&](const Finding& finding) {
    print_finding(finding);
    has_failed = has_failed || finding.verdict == Verdict::broken;
  };
  report({Verdict::ok, "version",
          fmt::format("farblk {} on Linux {}", version(),
                      read_attribute("/proc/sys/kernel/osrelease"))});
  report(check_io_uring());
  const bool can_connect = !has_failed;
  check_rdma(report);
  for (const auto check : {check_locked_memory, check_nbd_module, check_ublk, check_fuse}) {
    report(check());
  }
  for (const std::string& uri : std::exchange(session.paths, {})) {
    print(fmt::format("\npath {}\n", printable(uri)));
    if (can_connect) try_path(uri, session, load_time, report);
  }
  return has_failed ? 1 : 0;
}

}  // namespace farblk::cli
