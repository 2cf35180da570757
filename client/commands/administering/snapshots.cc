// farblk snapshot.
#include <fmt/chrono.h>

#include <algorithm>

#include "client/commands/administering/export_listing.h"
#include "client/commands/table.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

void sort_by_age(std::vector<Folder>& snapshots) {
  std::ranges::sort(snapshots, {}, [](const Folder& one) {
    return std::tuple(one.number("taken_at"), one.number("taken_at_us"), one.name());
  });
}

constexpr std::string_view kDigits = "0123456789";

// With a 0 in the place of each number.
std::string shape_of(std::string_view name) {
  std::string shape;
  for (const char letter : name) {
    const bool is_digit = kDigits.find(letter) != std::string_view::npos;
    if (!is_digit || !shape.ends_with('0')) shape += is_digit ? '0' : letter;
  }
  return shape;
}

bool has_number(std::string_view name) {
  return name.find_first_of(kDigits) != std::string_view::npos;
}

// Names such as "mon" and "tue" have nothing in common but that they were taken with --keep.
bool is_in_series(const std::string& name, bool rotates, const std::string& model) {
  return has_number(model) ? shape_of(name) == shape_of(model) : rotates && !has_number(name);
}

// Only its own series, so that a nightly job spares the snapshot from before an upgrade. A command
// that is run again may name one that is no longer the newest.
std::vector<std::string> delete_surplus(DaemonLink& daemon, const std::string& export_name,
                                        const std::string& named, bool is_new, std::size_t keep) {
  const auto name_of = [](const Folder& one) {
    return one.text("name").substr(one.text("name").rfind('@') + 1);
  };
  const auto is_named = [&](const Folder& one) { return name_of(one) == named; };
  std::vector<Folder> older = daemon.exports();
  std::erase_if(older, [&](const Folder& one) {
    return one.text("snapshot_of") != printable(export_name) || one.text("status") == "orphaned" ||
           !is_in_series(name_of(one), one.number("rotates") != 0, named);
  });
  sort_by_age(older);
  if (is_new)
    std::ranges::stable_partition(older, std::not_fn(is_named));  // Whatever the clock says.
  older.resize(older.size() - std::min(older.size(), keep));
  std::erase_if(older, is_named);
  std::vector<std::string> deleted;
  for (const Folder& one : older) {
    try {
      daemon.command("delete_snapshot", {export_name, name_of(one)});
      deleted.push_back(name_of(one));
    } catch (const Error& error) {
      if (error.code() != EBUSY && error.code() != ENOENT && error.code() != ENOMEDIUM) throw;
      log::warning("{} (so it stays until the next time)", error.what());
    }
  }
  return deleted;
}

// An export and its snapshots, which may be written as the listings have them: EXPORT@NAME.
std::vector<std::string> parse_names(Invocation& call, std::size_t count) {
  std::vector<std::string> words = call.parse(count, count);
  for (std::string& word : std::span(words).subspan(1)) {
    if (word.starts_with(words[0] + "@")) word.erase(0, words[0].size() + 1);
  }
  return words;
}

}  // namespace

int run_snapshot_create(Invocation& call) {
  DaemonLink daemon(call.options());
  std::size_t keep = 0;
  bool may_exist = false;
  call.options()
      .value("keep", "N",
             "then delete all but the newest N of its series: the snapshots whose names differ "
             "only in their numbers",
             [&](const std::string& text) { keep = to_number(text, 1, 1'000'000); })
      .flag("if-missing", "take none if there is one with that name", may_exist);
  call.offer_json();
  std::vector<std::string> words = call.parse(2, 2);
  const std::string whole_name = words[0] + "@" + words[1];
  if (keep != 0 && !has_number(words[1])) words.emplace_back("rotates");
  bool has_taken = true;
  try {
    daemon.command("create_snapshot", words);
  } catch (const Error& error) {
    if (error.code() != EEXIST || !may_exist ||
        !is_snapshot(daemon.find_export(whole_name).value_or(Folder())))
      throw;
    has_taken = false;
  }
  const auto deleted = keep != 0 ? delete_surplus(daemon, words[0], words[1], has_taken, keep)
                                 : std::vector<std::string>();
  for (const std::string& name : deleted) log::info("deleted {}@{}", words[0], name);
  Record outcome = describe(daemon, whole_name);
  outcome.push_back({"deleted", deleted});
  call.report(has_taken || !deleted.empty(), std::move(outcome), {whole_name});
  return 0;
}

int run_snapshot_delete(Invocation& call) {
  DaemonLink daemon(call.options());
  bool force = false;
  bool may_be_missing = false;
  call.options()
      .flag("force", "even if it is in use", force)
      .flag("if-exists", "do nothing if there is no such snapshot", may_be_missing);
  call.offer_json();
  std::vector<std::string> words = parse_names(call, 2);
  if (force) words.emplace_back("force");
  call.report(
      remove_by(daemon, "delete_snapshot", words, words[0] + "@" + words[1], may_be_missing), {});
  return 0;
}

int run_snapshot_rollback(Invocation& call) {
  DaemonLink daemon(call.options());
  call.offer_json();
  const std::vector<std::string> words = parse_names(call, 2);
  daemon.command("roll_back", words);
  call.report(true, describe(daemon, words[0]));
  return 0;
}

int run_snapshot_diff(Invocation& call) {
  DaemonLink daemon(call.options());
  bool json = false;
  call.options().flag("json", "print JSON", json);
  const std::string answer = daemon.ask("diff_snapshots", parse_names(call, 3));
  Table table({">OFFSET", ">LENGTH"});
  std::vector<Record> ranges;
  std::uint64_t total = 0;
  for (const std::string_view line : split(answer, '\n')) {
    const auto numbers = split(line, ' ');
    if (numbers.size() != 2) continue;
    const std::uint64_t length = parse_number(numbers[1]).value_or(0);
    total += length;
    table.add({std::string(numbers[0]), std::string(numbers[1])});
    if (json)
      ranges.push_back({{"offset", parse_number(numbers[0]).value_or(0)}, {"length", length}});
  }
  const Record document{{"changed_bytes", total}, {"ranges", ranges}};
  json ? print_json(document) : print(table.text());
  if (!json) log::info("{} may have changed", format_size(total));
  return 0;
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
  sort_by_age(snapshots);

  Table table({"SNAPSHOT", "TAKEN (UTC)", ">SIZE", ">ALLOCATED", "STATUS", ">PAUSE", "FILE"});
  Table nqns({"SNAPSHOT", "NQN"});
  std::vector<Record> records;
  std::string problems;
  for (const Folder& one : snapshots) {
    const std::string& name = one.text("name");
    const auto taken_at = static_cast<std::time_t>(one.number("taken_at"));
    table.add({name, fmt::format("{:%F %T}", fmt::gmtime(taken_at)), size_cell(one),
               size_cell(one, "allocated_bytes"), one.text("status"),
               format_latency(1e3 * static_cast<double>(one.number("pause_us"))),
               one.text("path")});
    records.push_back(record_of_snapshot(one));
    problems += problem_line(one);
    add_nqn(nqns, one);
  }
  const Record document{{"snapshots", records}};
  json ? print_json(document) : print(table.text() + text_below(nqns) + problems);
  return 0;
}

}  // namespace farblk::cli
