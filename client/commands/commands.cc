#include "client/commands/commands.h"

#include <algorithm>
#include <array>
#include <cstdio>

#include "core/log.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

struct Command {
  std::string_view name, operands, summary, example;
  int (*run)(Invocation&);
};

constexpr std::array kCommands{
    Command{"map", "EXPORT --path URI... (--nbd URI | --vhost SOCKET | --device DEVICE)",
            "Make a remote disk usable here, until it is unmapped",
            "vm1 --path rdma://192.0.2.1 --path 'tcp://192.0.2.1?standby' --device auto", run_map},
    Command{"unmap", "MAPPING", "Flush a mapping and end it", "vm1", run_unmap},
    Command{"resume", "MAPPING", "Let a blocked mapping go on with the disk as it is now", "vm1",
            run_resume},
    Command{"agent", "", "Hold several mappings, made by writing to map_device", "", run_agent},
    Command{"list", "URI", "Show a server's exports", "tcp://192.0.2.1", run_list},
    Command{"bench", "(EXPORT --path URI... | NBD-URI | --vhost SOCKET)", "Measure a disk's speed",
            "vm1 --path tcp://192.0.2.1 --rw randread --bs 4K --depth 64", run_bench},
    Command{"status", "", "Show exports, sessions, paths and mappings", "--json", run_status},
    Command{"top", "", "Watch IOPS, throughput, latency and queues; q quits", "--interval 0.5",
            run_top},
    Command{"tree", "[DIRECTORY]", "Print a program's attributes", "rtrs-client", run_tree},
    Command{"get", "ATTRIBUTE", "Print one attribute", "rtrs-client/s1/mpath_policy", run_get},
    Command{"set", "ATTRIBUTE VALUE", "Write one attribute",
            "rtrs-client/s1/add_path tcp://192.0.2.2", run_set},
    Command{"mount", "DIRECTORY", "Show the attributes as files, until unmounted", "/mnt/farblk",
            run_mount},
    Command{"doctor", "", "Check what this machine lacks, and say how to fix it", "", run_doctor},
};

struct HelpWasPrinted : std::exception {};

std::string overview() {
  std::string text =
      "Usage: farblk COMMAND [OPTION]...\n\n"
      "Uses disks that farblkd or Linux's rnbd_server exports.\n\nCommands:\n";
  for (const Command& command : kCommands) {
    text += fmt::format("  {:<8}{}\n", command.name, command.summary);
  }
  return text + "\n'farblk COMMAND --help' lists a command's options; see also farblk(8).\n";
}

std::string help_of(const Command& command) {
  std::string text =
      fmt::format("Usage: farblk {} {}{}[OPTION]...\n\n{}.\n", command.name, command.operands,
                  command.operands.empty() ? "" : " ", command.summary);
  if (!command.example.empty()) {
    text += fmt::format("\nExample:\n  farblk {} {}\n", command.name, command.example);
  }
  return text;
}

const Command& find_command(const std::string& name) {
  const auto* command = std::ranges::find(kCommands, name, &Command::name);
  if (command != kCommands.end()) return *command;
  if (name.starts_with('-')) {
    throw UsageError(printable(name), "the command must come first", "see 'farblk --help'");
  }
  std::vector<std::string> names;
  names.reserve(kCommands.size());
  for (const Command& known : kCommands) names.emplace_back(known.name);
  throw UsageError(printable(name), "unknown command",
                   fmt::format("did you mean '{}'?", nearest(name, names)));
}

int dispatch(const std::vector<std::string>& words) {
  const std::string& first = words[0];
  if (first == "--version") {
    print(fmt::format("farblk {}\n", version()));
    return 0;
  }
  if (first == "--help" || first == "-h" || first == "help") {
    if (words.size() > 1 && !words[1].starts_with('-')) return dispatch({words[1], "--help"});
    print(overview());
    return 0;
  }
  const Command& command = find_command(first);
  Invocation call(command.name, help_of(command), {words.begin() + 1, words.end()});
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

void Invocation::reject(std::string_view why) const {
  throw UsageError(name_, why, fmt::format("see 'farblk {} --help'", name_));
}

void print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error(errno, "cannot write to standard output");
  }
}

int run(const std::vector<std::string>& words) {
  if (words.empty()) {
    (void)std::fputs(overview().c_str(), stderr);
    return 2;
  }
  try {
    return dispatch(words);
  } catch (const HelpWasPrinted&) {
    return 0;
  } catch (const UsageError& error) {
    log::error("{}", error.what());
    return 2;
  } catch (const std::exception& error) {
    log::error("{}", error.what());
    return 1;
  }
}

}  // namespace farblk::cli
