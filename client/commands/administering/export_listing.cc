#include "client/commands/administering/export_listing.h"

#include <filesystem>

#include "core/net/uri.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

Record with_common_fields(const Folder& one, Record fields) {
  fields.insert(fields.end(), {{"path", one.text("path")},
                               {"size", one.number("size_bytes")},
                               {"status", one.text("status")},
                               {"problem", one.text("problem")},
                               {"disk_id", one.text("disk_id")},
                               {"connections", one.number("connections")},
                               {"iops", one.number("iops")},
                               {"bps", one.number("bps")},
                               {"burst_ms", one.number("burst_ms")}});
  for (const char* measure : {"allocated_bytes", "pool_free_bytes"}) {
    if (!one.text(measure).empty()) fields.push_back({measure, one.number(measure)});
  }
  if (!one.text("nqn").empty()) fields.push_back({"nqn", one.text("nqn")});
  return fields;
}

std::vector<std::string> rules_in(const Folder& one, std::string_view attribute) {
  std::vector<std::string> rules;
  for (const std::string_view rule : split(one.text(attribute), ' ')) {
    if (!rule.empty()) rules.emplace_back(rule);
  }
  return rules;
}

}  // namespace

std::string absolute_target(const std::string& target) {
  return is_address(target) || target.empty() ? target : std::filesystem::absolute(target).string();
}

std::string size_cell(const Folder& one, std::string_view attribute) {
  return one.text(attribute).empty() ? "" : format_size(one.number(attribute));
}

std::string problem_line(const Folder& one) {
  const std::string& problem = one.text("problem");
  return problem.empty() ? "" : printable(one.text("name") + ": " + problem) + "\n";
}

void add_nqn(Table& nqns, const Folder& one) {
  if (!one.text("nqn").empty()) nqns.add({one.text("name"), one.text("nqn")});
}

std::string text_below(const Table& table) { return table.empty() ? "" : "\n" + table.text(); }

Record record_of_export(const Folder& one) {
  Record fields{{"name", one.text("name")},
                {"origin", one.text("origin")},
                {"defined_at", one.text("defined_at")},
                {"options", one.text("options")}};
  for (const char* option : {"read_only", "shared", "no_trim", "direct", "sync"})
    fields.push_back({option, one.number(option) != 0});
  for (const char* option : {"id", "format", "on_full"})
    fields.push_back({option, one.text(option)});
  for (const char* option : {"allow", "allow_ro"})
    fields.push_back({option, rules_in(one, option)});
  fields.push_back({"sector_size", one.number("sector_size")});
  return with_common_fields(one, std::move(fields));
}

Record record_of_snapshot(const Folder& one) {
  const std::string& name = one.text("name");
  return with_common_fields(one, {{"name", name.substr(name.rfind('@') + 1)},
                                  {"export", one.text("snapshot_of")},
                                  {"exported_as", name},
                                  {"taken_at", one.number("taken_at")},
                                  {"pause_us", one.number("pause_us")}});
}

Record describe(DaemonLink& daemon, const std::string& name) {
  const auto one = daemon.find_export(name);
  if (!one) return {};
  if (is_snapshot(*one)) return {{"snapshot", record_of_snapshot(*one)}};
  return {{"export", record_of_export(*one)}};
}

bool remove_by(DaemonLink& daemon, std::string_view action, const std::vector<std::string>& words,
               const std::string& name, bool may_be_missing) try {
  daemon.command(action, words);
  return true;
} catch (const Error& error) {
  if (error.code() != ENOENT || !may_be_missing || daemon.find_export(name)) throw;
  return false;
}

}  // namespace farblk::cli
