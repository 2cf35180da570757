#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "client/commands/watching/status_report.h"
#include "core/log.h"

namespace farblk::cli {
namespace {

std::size_t columns_of_output() {
  constexpr std::size_t kLeast = 80;
  winsize size{};
  ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
  return std::max<std::size_t>(size.ws_col, kLeast);
}

}  // namespace

int run_status(Invocation& call) {
  Programs programs(call.options());
  bool json = false;
  bool check = false;
  call.options()
      .flag("json", "print JSON", json)
      .flag("check", "print only what is wrong, and exit 1 if anything is", check);
  StatusReport report(call.parse(0, SIZE_MAX));
  Programs::Census census;
  if (check) census = programs.take_census();
  const auto units = programs.is_chosen() ? std::vector<UnitTrouble>() : troubled_units();
  if (!check && !units.empty()) census.answers = programs.take_census().answers;
  // This throws if nothing is running.
  if (census.answers.empty() && census.silent.empty() && units.empty())
    census.answers = programs.read("");
  for (const ProgramState& program : states_of(census.answers)) report.add(program);
  for (const auto& program : census.silent) report.add(program);
  for (const UnitTrouble& unit : units) report.add(unit);
  if (!report.unknown_names().empty() && report.problems().empty()) {
    throw Error(ENOENT, "cannot show " + *report.unknown_names().begin(),
                "no export, mapping or session here has that name", "'farblk status' lists them");
  }
  for (const std::string& name : report.unknown_names())
    log::warning("nothing here is called {}", name);
  if (json) {
    print_json(report.json());
  } else if (check) {
    for (const std::string& line : report.problems()) print(line + "\n");
  } else {
    print(report.text(columns_of_output()));
  }
  return !report.unknown_names().empty() || (check && !report.problems().empty()) ? 1 : 0;
}

}  // namespace farblk::cli
