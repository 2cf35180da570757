// farblk export move.
#include <fmt/format.h>

#include <thread>

#include "client/commands/administering/export_listing.h"
#include "client/commands/progress.h"
#include "client/commands/table.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

// The daemon does the work, so the move goes on if this process ends.
Folder await_end(DaemonLink& daemon, const std::string& name, const std::string& target) {
  const std::string action = "cannot follow the move of " + printable(name);
  for (Progress progress;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) {
    Folder move;
    try {
      move = daemon.find_export(name).value_or(Folder()).at("move");
    } catch (const Error& error) {
      throw Error(error.code(), action, "the daemon has gone",
                  "when it is back, run this again: it does nothing if the disk has arrived");
    }
    if (move.text("target") != printable(target))
      throw Error(ECANCELED, action, "the daemon has restarted, or the export has gone",
                  "run this again");
    if (!is_under_way(move)) return move;
    progress.show(move.text("state"), move.number("copied_bytes"), move.number("left_bytes"));
  }
}

int cancel_move(const Invocation& call, DaemonLink& daemon, const std::string& name) {
  bool has_cancelled = true;
  try {
    daemon.command("cancel_move", {name});
  } catch (const Error& error) {
    if (error.code() != ESRCH) throw;
    log::info("{} is not being moved", name);
    has_cancelled = false;
  }
  call.report(has_cancelled, describe(daemon, name));
  return 0;
}

}  // namespace

int run_export_move(Invocation& call) {
  DaemonLink daemon(call.options());
  std::uint64_t rate = 0;
  bool returns_at_once = false;
  bool cancels = false;
  bool overwrites = false;
  call.options()
      .value(
          "bps", "RATE", "bytes a second (default: what leaves the clients most of their speed)",
          [&](const std::string& text) { rate = to_size(text, 64 << 10, std::uint64_t{1} << 40); })
      .flag("no-wait", "return once the copy has begun; 'farblk status' shows it", returns_at_once)
      .flag("cancel", "end the move, and leave the disk where it is", cancels)
      .flag("overwrite", "take a TARGET that is not empty", overwrites);
  call.offer_json();
  const std::vector<std::string> operands = call.parse(1, 2);
  const std::string& name = operands[0];
  if (cancels) return cancel_move(call, daemon, name);
  if (operands.size() < 2) call.reject("it needs a target, or --cancel");
  const std::string target = absolute_target(operands[1]);

  const Folder before = daemon.find_export(name).value_or(Folder());
  const bool has_begun =
      is_under_way(before.at("move")) && before.text("move/target") == printable(target);
  if (!has_begun && !target.empty() && before.text("path") == printable(target)) {
    call.report(false, describe(daemon, name), {fmt::format("{} is on {} already", name, target)});
    return 0;
  }
  std::vector<std::string> words{name, target, std::to_string(rate)};
  if (overwrites) words.emplace_back("overwrite");
  if (!has_begun) daemon.command("move", words);
  if (has_begun && rate != 0) log::warning("it is being moved already, and keeps its rate");
  if (returns_at_once) {
    call.report(!has_begun, describe(daemon, name));
    return 0;
  }

  const Folder move = await_end(daemon, name, target);
  if (move.text("state") != "done")
    throw RelayedError(static_cast<int>(move.number("errno")), move.text("error"));
  if (const Folder after = daemon.find_export(name).value_or(Folder());
      after.text("path") != after.text("defined_path"))
    log::warning("{}", after.text("advice"));
  Record outcome = describe(daemon, name);
  outcome.insert(outcome.end(), {{"old_path", before.text("path")},
                                 {"copied_bytes", move.number("copied_bytes")},
                                 {"pause_us", move.number("pause_us")}});
  call.report(
      true, std::move(outcome),
      {fmt::format("{} is on {} now; its writes were held for {}, and {} stays until you delete it",
                   name, target, format_latency(1e3 * static_cast<double>(move.number("pause_us"))),
                   before.text("path"))});
  return 0;
}

}  // namespace farblk::cli
