// The subcommands that read or write attributes: tree, get, set, unmap and resume.
#include <fmt/format.h>

#include <algorithm>

#include "client/commands/program_state.h"
#include "core/log.h"
#include "core/process/locations.h"
#include "core/text.h"
#include "ublk/orphans.h"

namespace farblk::cli {
namespace {

struct FoundMapping {
  std::string socket, folder;
};

std::vector<Programs::Answer> read_mappings(const Programs& programs) {
  try {
    return programs.read("rnbd-client/ctl/devices");
  } catch (const Error& error) {
    if (error.code() != ENOENT) throw;
    return {};  // Only a daemon is there.
  }
}

// By its name, or failing that by its device or URI.
FoundMapping find_mapping(const Programs& programs, const std::string& wanted) {
  const auto answers = read_mappings(programs);
  std::string known;
  for (const std::string_view attribute : {"name", "address"}) {
    std::vector<FoundMapping> found;
    for (const auto& [socket, entries] : answers) {
      for (const tree::Entry& entry : entries) {
        if (entry.kind != tree::Kind::value || file_name_of(entry.path) != attribute) continue;
        if (entry.text == printable(wanted)) found.push_back({socket, folder_of(entry.path)});
        if (attribute == "name") known += (known.empty() ? "" : ", ") + entry.text;
      }
    }
    if (found.size() == 1) return found.front();
    if (found.size() > 1) {
      throw Error(ENOTUNIQ, "several programs have the mapping " + printable(wanted),
                  found[0].socket + " and " + found[1].socket, "choose one with --control");
    }
  }
  throw Error(ENOENT, "cannot find the mapping " + printable(wanted),
              known.empty() ? "nothing is mapped" : "the mappings are " + known);
}

// Empty if it names none. A mapping must still come down after its file was deleted or spoilt.
std::string control_socket_in(const std::string& mapping_file) {
  try {
    const std::vector<IniSection> sections = read_ini(mapping_file);
    const auto found = std::ranges::find(sections[0].entries, "control", &IniEntry::key);
    if (found != sections[0].entries.end()) return found->value;
  } catch (const Error& error) {
    log::warning("{}", error.what());
  }
  return "";
}

// One that cannot be resumed does not keep the others waiting.
int resume_all(const Invocation& call, const Programs& programs) {
  std::vector<std::string> resumed;
  std::vector<std::string> failed;
  for (const ProgramState& program : states_of(read_mappings(programs))) {
    for (const Folder& one : program.mappings()) {
      if (one.text("rnbd/status") != "blocked") continue;
      try {
        write_attribute(program.socket,
                        fmt::format("rnbd-client/ctl/devices/{}/rnbd/resume", one.name()), "1");
        resumed.push_back(one.text("rnbd/name"));
      } catch (const Error& error) {
        log::error("mapping {}: {}", one.text("rnbd/name"), error.what());
        failed.push_back(one.text("rnbd/name"));
      }
    }
  }
  call.report(!resumed.empty(), {{"resumed", resumed}, {"failed", failed}}, resumed);
  return failed.empty() ? 0 : 1;
}

std::string draw_tree(const std::vector<tree::Entry>& entries) {
  const auto level_of = [](const std::string& path) {
    return path.empty() ? 0 : 1 + std::ranges::count(path, '/');
  };
  const bool lone = entries.front().kind != tree::Kind::directory;
  const auto top = level_of(entries.front().path) + (lone ? 0 : 1);
  std::string text;
  for (const tree::Entry& entry : entries) {
    if (level_of(entry.path) < top) continue;
    text.append(2 * (level_of(entry.path) - top), ' ').append(file_name_of(entry.path));
    if (entry.kind == tree::Kind::directory) {
      text += "/\n";
    } else if (entry.kind == tree::Kind::action) {
      text += " (write to act)\n";
    } else {
      text += entry.text.empty() ? " =\n" : " = " + entry.text + "\n";
    }
  }
  return text;
}

std::string list_paths(const std::vector<tree::Entry>& entries) {
  std::string text;
  for (const tree::Entry& entry : entries) {
    if (entry.kind == tree::Kind::directory) continue;
    text += entry.kind == tree::Kind::action ? entry.path + "\n"
                                             : entry.path + " = " + entry.text + "\n";
  }
  return text;
}

}  // namespace

int run_tree(Invocation& call) {
  Programs programs(call.options());
  bool indented = false;
  call.options().flag("indent", "draw a tree, in place of one whole path per line", indented);
  const auto operands = call.parse(0, 1);
  const auto answers = programs.read(operands.empty() ? "" : operands[0]);
  for (const auto& [socket, entries] : answers) {
    if (answers.size() > 1) print(fmt::format("# {}\n", printable(socket)));
    print(indented ? draw_tree(entries) : list_paths(entries));
  }
  return 0;
}

int run_get(Invocation& call) {
  Programs programs(call.options());
  const auto entries = programs.read_one(call.parse(1, 1)[0], 1).entries;
  if (entries.front().kind != tree::Kind::directory) {
    print(entries.front().text + "\n");
    return 0;
  }
  for (std::size_t i = 1; i < entries.size(); ++i) print(file_name_of(entries[i].path) + "\n");
  return 0;
}

int run_set(Invocation& call) {
  Programs programs(call.options());
  call.offer_json();
  const auto operands = call.parse(2, SIZE_MAX);
  std::string value = operands[1];
  for (std::size_t i = 2; i < operands.size(); ++i) value += " " + operands[i];  // As echo does.
  const auto [socket, before] = programs.read_one(operands[0], 0);
  const std::string answer = ask_attribute(socket, operands[0], value);
  // Only a setting can be read back. An action has acted.
  const bool is_setting = before.front().kind == tree::Kind::setting;
  std::vector<std::string> lines;
  for (const std::string_view line : split(answer, '\n')) {
    if (!line.empty()) lines.emplace_back(line);
  }
  call.report(!is_setting || !call.wants_json() || read_tree(socket, operands[0], 0) != before, {},
              lines);
  return 0;
}

int run_unmap(Invocation& call) {
  Programs programs(call.options());
  bool force = false;
  call.options().flag("force", "even if it is in use, or its writes cannot be flushed", force);
  std::string config;
  call.options().text("config", "FILE", "the mapping's file, which may name its control socket",
                      config);
  bool spares_nbd = false;
  call.options().flag("unless-nbd", "do nothing if the mapping is an NBD listener", spares_nbd);
  call.offer_json();
  const std::string name = call.parse(1, 1)[0];
  if (!config.empty()) {
    programs.choose_unless_chosen(control_socket_in(config));
  }
  FoundMapping found;
  try {
    found = find_mapping(programs, name);
  } catch (const Error& error) {
    const auto device = error.code() == ENOTUNIQ ? std::nullopt : ublk::find_device_named(name);
    if (!device) throw;
    if (!force) {
      throw Error(
          error.code(), "cannot unmap " + printable(name),
          fmt::format("the process of {} does not answer ({})", device->path(), error.what()),
          "start that again, or use --force, which fails the I/O that waits for it");
    }
    ublk::remove_orphan(*device);
    call.report(true, {});
    return 0;
  }
  if (spares_nbd &&
      read_tree(found.socket, found.folder + "/address").front().text.starts_with("nbd")) {
    call.report(false, {});
    return 0;
  }
  write_attribute(found.socket, found.folder + "/unmap_device", force ? "force" : "normal");
  call.report(true, {});
  return 0;
}

int run_resume(Invocation& call) {
  Programs programs(call.options());
  bool all = false;
  call.options().flag("all", "every mapping that is blocked", all);
  call.offer_json();
  const auto operands = call.parse(0, 1);
  if (all == !operands.empty()) call.reject("it needs either a mapping or --all");
  if (all) return resume_all(call, programs);
  const auto [socket, folder] = find_mapping(programs, operands[0]);
  write_attribute(socket, folder + "/resume", "1");
  call.report(true, {});
  return 0;
}

}  // namespace farblk::cli
