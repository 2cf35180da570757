#include "client/commands/commands.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>

#include "core/log.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

struct Command {
  std::string_view name, operands, summary, example;
  int (*run)(Invocation&);
  std::span<const Command> subcommands;  // In place of `run`.
};

constexpr std::array kExportCommands{
    Command{"add", "NAME TARGET [EXPORT-OPTION]...",
            "Offer a disk, or create or clone an image and offer that",
            "vm1 /srv/vm1.img --size 20G allow=192.0.2.0/24 iops=5000", run_export_add},
    Command{"set", "NAME EXPORT-OPTION...", "Change an export's options while it is in use",
            "vm1 iops=0 bps=200M no-trim", run_export_set},
    Command{"resize", "NAME [+]SIZE", "Grow a disk while it is in use", "vm1 +10G",
            run_export_resize},
    Command{"move", "NAME (TARGET | --cancel)", "Move a disk to other storage while it is in use",
            "vm1 /fast/vm1.img", run_export_move},
    Command{"rename", "NAME NEW-NAME", "Give an export and its snapshots another name", "vm1 mail",
            run_export_rename},
    Command{"accept", "NAME [HOSTNQN]",
            "Let NVMe hosts that are refused have the disk as it is now", "vm1", run_export_accept},
    Command{"remove", "NAME", "Stop offering a disk; its data stays unless you say --delete", "vm1",
            run_export_remove},
    Command{"list", "", "Show the exports", "--json", run_export_list},
};
constexpr std::string_view kExportOptionsHelp =
    "\nExport options, which farblkd(8) explains:\n"
    "  ro | rw, shared | no-shared, sync | no-sync, no-trim | trim,\n"
    "  allow=RULE..., allow-ro=RULE..., format=raw, on-full=wait|fail,\n"
    "  iops=N, bps=SIZE (0 for no limit), burst=SECONDS\n"
    "  and only when it is added: direct, id=TEXT, sector-size=N\n"
    "A RULE is an address, a network, psk:NAME, cert:NAME, nqn:HOSTNQN, any, local, unix,\n"
    "default or none.\n";

constexpr std::array kSnapshotCommands{
    Command{"create", "EXPORT NAME", "Keep a disk as it is now, as the export EXPORT@NAME",
            "vm1 nightly", run_snapshot_create},
    Command{"delete", "EXPORT NAME", "Delete a snapshot and its data", "vm1 nightly",
            run_snapshot_delete},
    Command{"rollback", "EXPORT NAME",
            "Make a disk as it was in a snapshot, and lose what is newer", "vm1 nightly",
            run_snapshot_rollback},
    Command{"diff", "EXPORT OLD NEW", "Show where two snapshots differ", "vm1 monday tuesday",
            run_snapshot_diff},
    Command{"list", "[EXPORT]", "Show the snapshots, oldest first", "vm1", run_snapshot_list},
};

constexpr std::array kCommands{
    Command{"map", "EXPORT --path URI... (--nbd URI | --vhost SOCKET | --device DEVICE)",
            "Make a remote disk usable here, until it is unmapped",
            "vm1 --path rdma://192.0.2.1 --path 'tcp://192.0.2.1?standby' --device auto", run_map},
    Command{"unmap", "MAPPING", "Flush a mapping and end it", "vm1", run_unmap},
    Command{"resume", "(MAPPING | --all)", "Let a blocked mapping go on with the disk as it is now",
            "vm1", run_resume},
    Command{"agent", "", "Hold several mappings, made by writing to map_device", "", run_agent},
    Command{"list", "URI", "Show a server's exports", "tcp://192.0.2.1", run_list},
    Command{"bench", "(EXPORT --path URI... | NBD-URI | NVME-URI | --vhost SOCKET)",
            "Measure a disk's speed", "vm1 --path tcp://192.0.2.1 --rw randread --bs 4K --depth 64",
            run_bench},
    Command{"export", "", "Add, change, move, remove and list the exports of the daemon here", "",
            nullptr, kExportCommands},
    Command{"snapshot", "", "Create, compare, roll back to and delete snapshots of its images", "",
            nullptr, kSnapshotCommands},
    Command{"backup", "EXPORT@SNAPSHOT FILE --path URI...",
            "Bring a file up to a snapshot, reading only what has changed",
            "vm1@nightly /backup/vm1.img --path tcp://192.0.2.1", run_backup},
    Command{"freeze", "EXPORT... -- COMMAND...",
            "Hold the writes to its exports while a command runs",
            "vm1 -- lvcreate --snapshot --size 5G --name vm1-nightly vg0/vm1", run_freeze},
    Command{"status", "[NAME]...", "Show what is wrong, and the exports, mappings and sessions",
            "vm1", run_status},
    Command{"metrics", "", "Print the mappings' Prometheus metrics", "", run_metrics},
    Command{"top", "[FILTER]", "Watch IOPS, throughput, latency and queues; q quits",
            "--interval 0.5", run_top},
    Command{"tree", "[DIRECTORY]", "Print a program's attributes", "rtrs-client", run_tree},
    Command{"get", "ATTRIBUTE", "Print one attribute", "rtrs-client/s1/mpath_policy", run_get},
    Command{"set", "ATTRIBUTE VALUE", "Write one attribute",
            "rtrs-client/s1/add_path tcp://192.0.2.2", run_set},
    Command{"mount", "DIRECTORY", "Show the attributes as files, until unmounted", "/mnt/farblk",
            run_mount},
    Command{"doctor", "", "Check this machine, or a path, and say how to fix it",
            "--path rdma://192.0.2.1", run_doctor},
};

struct HelpWasPrinted : std::exception {};

// `prefix` is the words before the command, such as "farblk export".
std::string overview(std::span<const Command> commands, std::string_view prefix,
                     std::string_view summary) {
  std::string text =
      fmt::format("Usage: {} COMMAND [OPTION]...\n\n{}.\n\nCommands:\n", prefix, summary);
  for (const Command& command : commands) {
    text += fmt::format("  {:<10}{}\n", command.name, command.summary);
  }
  return text +
         fmt::format("\n'{} COMMAND --help' lists a command's options; see also farblk(8).\n",
                     prefix);
}

std::string help_of(const Command& command, std::string_view whole_name) {
  const bool ends_in_a_command = command.operands.find(" -- ") != std::string_view::npos;
  std::string text = fmt::format(
      "Usage: farblk {} {}\n\n{}.\n", whole_name,
      ends_in_a_command ? fmt::format("[OPTION]... {}", command.operands)
                        : std::string(trim(fmt::format("{} [OPTION]...", command.operands))),
      command.summary);
  if (command.operands.find("EXPORT-OPTION") != std::string_view::npos) text += kExportOptionsHelp;
  if (!command.example.empty()) {
    text += fmt::format("\nExample:\n  farblk {} {}\n", whole_name, command.example);
  }
  return text;
}

const Command& find_command(std::span<const Command> commands, const std::string& name,
                            std::string_view prefix) {
  const auto command = std::ranges::find(commands, name, &Command::name);
  if (command != commands.end()) return *command;
  if (name.starts_with('-')) {
    throw UsageError(printable(name), "the command must come first",
                     fmt::format("see '{} --help'", prefix));
  }
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const Command& known : commands) names.emplace_back(known.name);
  const auto meant = likely_meant(name, names);
  throw UsageError(
      printable(name), "unknown command",
      meant ? fmt::format("did you mean '{}'?", *meant) : fmt::format("see '{} --help'", prefix));
}

bool asks_for_help(const std::string& word) {
  return word == "--help" || word == "-h" || word == "help";
}

// Scripts rely on these words. See farblk(8).
std::string_view error_code_of(const std::exception& failure) {
  const auto* error = dynamic_cast<const Error*>(&failure);
  switch (error != nullptr ? error->code() : 0) {
    case EEXIST:
      return "exists";
    case ENOENT:
      return "missing";
    case EBUSY:
    case ENOTEMPTY:
    case EADDRINUSE:
      return "in-use";
    case ECONNREFUSED:
      return "no-daemon";
    case EINVAL:
      return "invalid";
    case ENOMEDIUM:
      return "unavailable";
    case ENOSPC:
    case EDQUOT:
      return "no-space";
    case ECANCELED:
      return "cancelled";
    default:
      return "failed";
  }
}

void print_failure(const std::exception& failure) try {
  print_json({{"error", Record{{"code", std::string(error_code_of(failure))},
                               {"message", std::string(failure.what())}}}});
} catch (const Error& error) {
  log::debug("{}", error.what());  // The failure itself has gone to standard error.
}

int dispatch(std::vector<std::string> words) {
  if (!words.empty() && words[0] == "--version") {
    print(fmt::format("farblk {}\n", version()));
    return 0;
  }
  if (words.size() > 1 && asks_for_help(words[0]) && !words[1].starts_with('-')) {
    words.erase(words.begin());
    words.emplace_back("--help");
  }
  constexpr std::string_view kProgram = "farblk";
  std::string prefix(kProgram);
  Command command{.summary = "Uses disks that farblkd or Linux's rnbd_server exports",
                  .subcommands = kCommands};
  for (; command.run == nullptr; words.erase(words.begin())) {
    const std::string text = overview(command.subcommands, prefix, command.summary);
    if (words.empty()) {
      (void)std::fputs(text.c_str(), stderr);
      return 2;
    }
    if (asks_for_help(words[0])) {
      print(text);
      return 0;
    }
    command = find_command(command.subcommands, words[0], prefix);
    prefix += " " + words[0];
  }
  const std::string name = prefix.substr(kProgram.size() + 1);
  Invocation call(name, help_of(command, name), std::move(words));
  return command.run(call);
}

}  // namespace

Invocation::Invocation(std::string_view name, std::string help, std::vector<std::string> words)
    : name_(name), help_(std::move(help)), words_(std::move(words)) {}

std::vector<std::string> Invocation::parse(std::size_t least, std::size_t most) {
  options_.flag("verbose,v", "log every detail", verbose_).flag("help,h", "show this", wants_help_);
  std::vector<std::string> operands = options_.parse_command_line(words_);
  if (wants_help_) {
    print(help_ + "\nOptions:\n" + options_.help());
    throw HelpWasPrinted();
  }
  if (verbose_) set_log_level(LogLevel::debug);
  if (operands.size() < least) reject("an argument is missing");
  if (operands.size() > most) reject(fmt::format("unexpected '{}'", printable(operands[most])));
  return operands;
}

std::vector<std::string> Invocation::take_words_after_dashes() {
  const auto dashes = std::ranges::find(words_, "--");
  if (dashes == words_.end()) return {};
  std::vector<std::string> rest(dashes + 1, words_.end());
  words_.erase(dashes, words_.end());
  return rest;
}

void Invocation::offer_json() { options_.flag("json", "print the outcome as JSON", wants_json_); }

void Invocation::report(bool has_changed, Record fields,
                        const std::vector<std::string>& lines) const {
  fields.insert(fields.begin(), {"changed", has_changed});
  if (wants_json_) return print_json(fields);
  for (const std::string& line : lines) print(printable(line) + "\n");
}

void Invocation::reject(std::string_view why) const {
  throw UsageError(name_, why, fmt::format("see 'farblk {} --help'", name_));
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error(errno, "cannot write to standard output");
  }
}

int run(const std::vector<std::string>& words) {
  try {
    return dispatch(words);
  } catch (const HelpWasPrinted&) {
    return 0;
  } catch (const std::exception& error) {
    log::error("{}", error.what());
    const auto options_end = std::ranges::find(words, "--");
    if (std::find(words.begin(), options_end, "--json") != options_end) print_failure(error);
    return dynamic_cast<const UsageError*>(&error) != nullptr ? 2 : 1;
  }
}

}  // namespace farblk::cli
