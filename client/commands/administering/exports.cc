// farblk export, but for its moves.
#include <fmt/format.h>

#include "client/commands/administering/export_listing.h"
#include "client/commands/table.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

// For a command that may find the export just as it is asked to leave it.
int change_export(const Invocation& call, DaemonLink& daemon, std::string_view action,
                  const std::vector<std::string>& words, std::string_view telling_attribute) {
  const auto look = [&] {
    return daemon.find_export(words[0]).value_or(Folder()).text(telling_attribute);
  };
  const std::string before = look();
  daemon.command(action, words);
  call.report(look() != before, describe(daemon, words[0]));
  return 0;
}

}  // namespace

int run_export_add(Invocation& call) {
  DaemonLink daemon(call.options());
  std::vector<std::string> requests;
  bool preallocate = false;
  bool may_exist = false;
  call.options()
      .value("size", "SIZE", "create TARGET as a sparse image of this size",
             [&](const std::string& text) {
               requests.push_back(fmt::format("--size={}", to_disk_size(text)));
             })
      .flag("preallocate", "with --size: allocate all of it, and set no-trim", preallocate)
      .value("from", "EXPORT[@SNAPSHOT]", "create TARGET as a writable clone of this",
             [&](const std::string& origin) {
               if (origin.empty()) throw Error(EINVAL, "bad value ''", "expected an export's name");
               requests.push_back("--from=" + origin);
             })
      .flag("if-missing", "do nothing if NAME is exported already", may_exist);
  call.offer_json();
  std::vector<std::string> words = call.parse(2, SIZE_MAX);
  words[1] = absolute_target(words[1]);
  words.insert(words.end(), requests.begin(), requests.end());
  if (preallocate) words.emplace_back("--preallocate");
  bool has_added = true;
  try {
    daemon.command("add", words);
  } catch (const Error& error) {
    const auto present =
        error.code() == EEXIST && may_exist ? daemon.find_export(words[0]) : std::nullopt;
    if (!present) throw;
    // It may have been moved since. Otherwise the script is about to use another disk than it
    // thinks.
    if (present->text("path") != printable(words[1]) && present->number("moves") == 0) {
      throw Error(EEXIST, "cannot add the export " + printable(words[0]),
                  "it exists with another target, " + present->text("path"));
    }
    has_added = false;
  }
  call.report(has_added, describe(daemon, words[0]));
  return 0;
}

int run_export_set(Invocation& call) {
  DaemonLink daemon(call.options());
  call.offer_json();
  return change_export(call, daemon, "set", call.parse(2, SIZE_MAX), "options");
}

int run_export_resize(Invocation& call) {
  DaemonLink daemon(call.options());
  call.offer_json();
  std::vector<std::string> words = call.parse(2, 2);
  const std::string sign = words[1].starts_with('+') ? "+" : "";
  try {
    if (words[1].starts_with('-')) throw Error(EINVAL, printable(words[1]), "a disk can only grow");
    if (words[1] != "auto")
      words[1] = sign + std::to_string(to_disk_size(words[1].substr(sign.size())));
  } catch (const Error& error) {
    call.reject(error.what());
  }
  return change_export(call, daemon, "resize", words, "size_bytes");
}

int run_export_rename(Invocation& call) {
  DaemonLink daemon(call.options());
  call.offer_json();
  const std::vector<std::string> words = call.parse(2, 2);
  daemon.command("rename", words);
  call.report(true, describe(daemon, words[1]));
  return 0;
}

int run_export_accept(Invocation& call) {
  DaemonLink daemon(call.options());
  call.offer_json();
  const std::vector<std::string> words = call.parse(1, 2);
  daemon.command("accept", words);
  call.report(true, describe(daemon, words[0]));
  return 0;
}

int run_export_remove(Invocation& call) {
  DaemonLink daemon(call.options());
  bool force = false;
  bool deletes = false;
  bool may_be_missing = false;
  call.options()
      .flag("delete", "delete its image and its snapshots too", deletes)
      .flag("force", "even if it is in use, or has snapshots", force)
      .flag("if-exists", "do nothing if there is no such export", may_be_missing);
  call.offer_json();
  std::vector<std::string> words = call.parse(1, 1);
  if (force) words.emplace_back("force");
  if (deletes) words.emplace_back("delete");
  call.report(remove_by(daemon, "remove", words, words[0], may_be_missing), {});
  return 0;
}

int run_export_list(Invocation& call) {
  DaemonLink daemon(call.options());
  bool json = false;
  call.options().flag("json", "print JSON", json);
  call.parse(0, 0);
  Table table({"EXPORT", ">SIZE", ">ALLOCATED", ">POOL FREE", "STATUS", ">CONNECTIONS", "ORIGIN",
               "OPTIONS", "TARGET"});
  Table nqns({"EXPORT", "NQN"});
  std::vector<Record> records;
  std::string problems;
  for (const Folder& one : daemon.exports()) {
    if (is_snapshot(one)) continue;
    table.add({one.text("name"), size_cell(one), size_cell(one, "allocated_bytes"),
               size_cell(one, "pool_free_bytes"), one.text("status"), one.text("connections"),
               one.text("origin"), one.text("options"), one.text("path")});
    records.push_back(record_of_export(one));
    problems += problem_line(one);
    add_nqn(nqns, one);
  }
  const Record document{{"exports", records}};
  json ? print_json(document) : print(table.text() + text_below(nqns) + problems);
  return 0;
}

}  // namespace farblk::cli
