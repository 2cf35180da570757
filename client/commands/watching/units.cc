#include "client/commands/watching/units.h"

#include <fmt/format.h>
#include <systemd/sd-daemon.h>

#include <chrono>
#include <map>
#include <memory>

#include "core/process/locations.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

using Properties = std::map<std::string_view, std::string_view>;

// systemctl also reaches a systemd that has no bus.
std::string ask_systemd() {
  constexpr const char* kQuestion =
      "systemctl show --property "
      "Id,Job,ActiveState,SubState,NRestarts,ActiveEnterTimestampMonotonic "
      "farblkd.service 'farblk-*@*.service'";
  // NOLINTNEXTLINE(cert-env33-c): the command is a constant.
  const std::unique_ptr<FILE, int (*)(FILE*)> answer(popen(kQuestion, "re"), pclose);
  if (!answer) return {};
  return read_file(fmt::format("/proc/self/fd/{}", fileno(answer.get()))).value_or("");
}

std::string_view trouble_of(Properties& unit) {
  constexpr std::uint64_t kRestartsOfALoop = 3;
  constexpr std::chrono::seconds kStableRun{30};
  const std::uint64_t restarts = parse_number(unit["NRestarts"]).value_or(0);
  const std::chrono::microseconds active_since(
      parse_number(unit["ActiveEnterTimestampMonotonic"]).value_or(0));
  const bool is_young =
      std::chrono::steady_clock::now().time_since_epoch() - active_since < kStableRun;
  const std::string_view state = unit["ActiveState"];
  if (state == "failed") return "it has failed";
  // Between two starts, it is inactive for as long as the units take that it comes after.
  if (state == "inactive" && unit["Job"].empty()) return "";
  const bool is_restarting = state == "active"
                                 ? restarts >= kRestartsOfALoop && is_young
                                 : restarts != 0 || unit["SubState"].starts_with("auto-restart");
  return is_restarting ? "it keeps restarting" : "";
}

}  // namespace

std::vector<UnitTrouble> troubled_units() {
  if (sd_booted() <= 0 || runtime_folder() != kSystemRuntimeFolder) return {};
  const std::string answer = ask_systemd() + "\n";
  std::vector<UnitTrouble> troubles;
  Properties unit;
  for (const std::string_view line : split(answer, '\n')) {
    if (const std::size_t equals = line.find('='); equals != std::string_view::npos) {
      unit[line.substr(0, equals)] = line.substr(equals + 1);
      continue;
    }
    if (const std::string_view trouble = unit.empty() ? "" : trouble_of(unit); !trouble.empty()) {
      troubles.push_back({std::string(unit["Id"]),
                          fmt::format("{}; see 'journalctl -u {}'", trouble, unit["Id"])});
    }
    unit.clear();
  }
  return troubles;
}

}  // namespace farblk::cli
