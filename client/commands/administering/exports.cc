// farblk export and farblk snapshot.
#include <fmt/chrono.h>

#include <algorithm>
#include <filesystem>

#include "client/commands/administering/daemon_link.h"
#include "client/commands/json.h"
#include "client/commands/table.h"
#include "core/net/uri.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

// The daemon has another working directory, and will have after a restart.
std::string absolute_target(const std::string& target) {
  return is_address(target) || target.empty() ? target : std::filesystem::absolute(target).string();
}

bool is_snapshot(const Folder& one) { return !one.text("snapshot_of").empty(); }

std::string size_cell(const Folder& one, std::string_view attribute = "size_bytes") {
  return one.text(attribute).empty() ? "" : format_size(one.number(attribute));
}

Record common_fields(const Folder& one) {
  Record fields{{"path", one.text("path")},          {"size", one.number("size_bytes")},
                {"status", one.text("status")},      {"problem", one.text("problem")},
                {"disk_id", one.text("disk_id")},    {"connections", one.number("connections")},
                {"iops", one.number("iops")},        {"bps", one.number("bps")},
                {"burst_ms", one.number("burst_ms")}};
  for (const char* measure : {"allocated_bytes", "pool_free_bytes"}) {
    if (!one.text(measure).empty()) fields.push_back({measure, one.number(measure)});
  }
  return fields;
}

Record joined(Record first, const Record& rest) {
  first.insert(first.end(), rest.begin(), rest.end());
  return first;
}

std::string problem_line(const Folder& one) {
  const std::string& problem = one.text("problem");
  return problem.empty() ? "" : printable(one.text("name") + ": " + problem) + "\n";
}

// For the two commands that differ only in what they take away.
int run_removal(Invocation& call, std::string_view action, std::size_t operands,
                const std::string& force_help) {
  DaemonLink daemon(call.options());
  bool force = false;
  call.options().flag("force", force_help, force);
  std::vector<std::string> words = call.parse(operands, operands);
  if (force) words.emplace_back("force");
  daemon.command(action, words);
  return 0;
}

}  // namespace

int run_export_add(Invocation& call) {
  DaemonLink daemon(call.options());
  std::vector<std::string> requests;
  bool preallocate = false;
  call.options()
      .value("size", "SIZE", "create TARGET as a sparse image of this size",
             [&](const std::string& text) {
               requests.push_back(fmt::format("--size={}", to_size(text, 1, INT64_MAX)));
             })
      .flag("preallocate", "with --size: allocate all of it, and set no-trim", preallocate)
      .value("from", "EXPORT[@SNAPSHOT]", "create TARGET as a writable clone of this",
             [&](const std::string& origin) {
               if (origin.empty()) throw Error(EINVAL, "bad value ''", "expected an export's name");
               requests.push_back("--from=" + origin);
             });
  std::vector<std::string> words = call.parse(2, SIZE_MAX);
  words[1] = absolute_target(words[1]);
  words.insert(words.end(), requests.begin(), requests.end());
  if (preallocate) words.emplace_back("--preallocate");
  daemon.command("add", words);
  return 0;
}

int run_export_set(Invocation& call) {
  DaemonLink daemon(call.options());
  daemon.command("set", call.parse(2, SIZE_MAX));
  return 0;
}

int run_export_remove(Invocation& call) {
  return run_removal(call, "remove", 1, "even if it is in use, or has snapshots");
}

int run_export_list(Invocation& call) {
  DaemonLink daemon(call.options());
  bool json = false;
  call.options().flag("json", "print JSON", json);
  call.parse(0, 0);
  Table table({"EXPORT", ">SIZE", ">ALLOCATED", ">POOL FREE", "STATUS", ">CONNECTIONS", "ORIGIN",
               "OPTIONS", "TARGET"});
  std::vector<Record> records;
  std::string problems;
  for (const Folder& one : daemon.exports()) {
    if (is_snapshot(one)) continue;
    table.add({one.text("name"), size_cell(one), size_cell(one, "allocated_bytes"),
               size_cell(one, "pool_free_bytes"), one.text("status"), one.text("connections"),
               one.text("origin"), one.text("options"), one.text("path")});
    records.push_back(joined({{"name", one.text("name")},
                              {"origin", one.text("origin")},
                              {"defined_at", one.text("defined_at")},
                              {"options", one.text("options")},
                              {"read_only", one.number("read_only") != 0},
                              {"shared", one.number("shared") != 0},
                              {"no_trim", one.number("no_trim") != 0}},
                             common_fields(one)));
    problems += problem_line(one);
  }
  const Record document{{"exports", records}};
  json ? print_json(document) : print(table.text() + problems);
  return 0;
}

int run_snapshot_create(Invocation& call) {
  DaemonLink daemon(call.options());
  const std::vector<std::string> words = call.parse(2, 2);
  daemon.command("create_snapshot", words);
  print(printable(words[0] + "@" + words[1]) + "\n");
  return 0;
}

int run_snapshot_delete(Invocation& call) {
  return run_removal(call, "delete_snapshot", 2, "even if it is in use");
}

int run_snapshot_list(Invocation& call) {
  DaemonLink daemon(call.options());
  bool json = false;
  call.options().flag("json", "print JSON", json);
  const std::vector<std::string> operands = call.parse(0, 1);
  const auto is_wanted = [&](const std::string& name) {
    return operands.empty() || name == printable(operands[0]);
  };
  std::vector<Folder> snapshots = daemon.exports();
  const bool exists = std::ranges::any_of(
      snapshots, [&](const Folder& one) { return is_wanted(one.text("name")); });
  std::erase_if(snapshots, [&](const Folder& one) {
    return !is_snapshot(one) || !is_wanted(one.text("snapshot_of"));
  });
  if (!operands.empty() && !exists && snapshots.empty()) {
    throw Error(ENOENT, "cannot list the snapshots of " + printable(operands[0]),
                "there is no such export", "'farblk export list' shows the names");
  }
  std::ranges::sort(snapshots, {}, [](const Folder& one) {
    return std::pair(one.number("taken_at"), one.name());
  });

  Table table({"SNAPSHOT", "TAKEN (UTC)", ">SIZE", ">ALLOCATED", "STATUS", ">PAUSE", "FILE"});
  std::vector<Record> records;
  std::string problems;
  for (const Folder& one : snapshots) {
    const std::string& name = one.text("name");
    const auto taken_at = static_cast<std::time_t>(one.number("taken_at"));
    table.add({name, fmt::format("{:%F %T}", fmt::gmtime(taken_at)), size_cell(one),
               size_cell(one, "allocated_bytes"), one.text("status"),
               format_latency(1e3 * static_cast<double>(one.number("pause_us"))),
               one.text("path")});
    records.push_back(joined({{"name", name.substr(name.rfind('@') + 1)},
                              {"export", one.text("snapshot_of")},
                              {"exported_as", name},
                              {"taken_at", one.number("taken_at")},
                              {"pause_us", one.number("pause_us")}},
                             common_fields(one)));
    problems += problem_line(one);
  }
  const Record document{{"snapshots", records}};
  json ? print_json(document) : print(table.text() + problems);
  return 0;
}

}  // namespace farblk::cli
