#include "daemon/exports/command_tree.h"

#include <fmt/ranges.h>

#include <set>

#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

using Words = std::vector<std::string>;

// One word to a line, so that a name or a path needs no quoting.
Words words_in(const std::string& text, std::size_t least, std::size_t most = SIZE_MAX) {
  const auto lines = split(text, '\n');
  if (text.empty() || lines.size() < least || lines.size() > most) {
    throw Error(EINVAL, "bad command", "it has too few or too many lines",
                "read the attribute for its usage");
  }
  return {lines.begin(), lines.end()};
}

// Which of the `known` words follow the first `operands`.
std::set<std::string> flags_in(const Words& words, std::size_t operands, const Words& known) {
  std::set<std::string> flags;
  for (const std::string& word : std::span(words).subspan(operands)) {
    if (std::ranges::count(known, word) == 0) {
      throw Error(EINVAL, fmt::format("bad value '{}'", printable(word)),
                  fmt::format("expected '{}'", fmt::join(known, "' or '")));
    }
    flags.insert(word);
  }
  return flags;
}

std::string usage_of(std::string_view lines) {
  return fmt::format("Usage, with a line for each word: {}", lines);
}

void list_snapshot_commands(tree::Directory& out, SnapshotCommands& snapshots) {
  out.slow_action("create_snapshot", usage_of("EXPORT NAME [rotates]"),
                  [&snapshots](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2, 3);
                    snapshots.create(words[0], words[1], !flags_in(words, 2, {"rotates"}).empty(),
                                     done);
                  });
  out.slow_action("delete_snapshot", usage_of("EXPORT NAME [force]"),
                  [&snapshots](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2, 3);
                    snapshots.erase(words[0], words[1], !flags_in(words, 2, {"force"}).empty(),
                                    done);
                  });
  out.slow_action("roll_back", usage_of("EXPORT NAME"),
                  [&snapshots](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2, 2);
                    snapshots.roll_back(words[0], words[1], done);
                  });
  out.query("diff_snapshots", usage_of("EXPORT OLD NEW"),
            [&snapshots](const std::string& text, const tree::Tell& tell, const Done& done) {
              const Words words = words_in(text, 3, 3);
              snapshots.compare(
                  words[0], words[1], words[2],
                  [tell, done](const std::vector<ByteRange>& ranges, const Error* error) {
                    std::string lines;
                    for (const ByteRange range : ranges)
                      lines += fmt::format("{} {}\n", range.offset, range.length);
                    tell(std::move(lines));
                    done(error);
                  });
            });
}

const ExportEntry& available(Exports& exports, const std::string& name, const std::string& action) {
  const ExportEntry& entry = exports.table().existing(name, action);
  if (!entry.exported) throw Error(ENOMEDIUM, action, "it is unavailable", entry.obstacle);
  return entry;
}

void list_move_commands(tree::Directory& out, Moves& moves) {
  out.slow_action("move", usage_of("NAME TARGET BPS [overwrite]"),
                  [&moves](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 3, 4);
                    moves.begin({words[0], words[1], to_size(words[2], 0, std::uint64_t{1} << 40),
                                 !flags_in(words, 3, {"overwrite"}).empty()},
                                done);
                  });
  out.slow_action(
      "cancel_move", usage_of("NAME"),
      [&moves](const std::string& name, const Done& done) { moves.cancel(name, done); });
}

}  // namespace

AddRequest parse_add_request(const std::string& text) {
  const Words words = words_in(text, 2);
  AddRequest request{.spec = {.name = words[0], .target = words[1]}};
  Words options;
  for (const std::string& word : std::span(words).subspan(2)) {
    const std::string value = word.substr(word.find('=') + 1);
    if (word.starts_with("--size=")) {
      request.size = to_size(value, 1, INT64_MAX);
    } else if (word.starts_with("--from=")) {
      if (value.empty())
        throw Error(EINVAL, "bad value '' for --from", "expected EXPORT or EXPORT@SNAPSHOT");
      request.origin = value;
    } else if (word == "--preallocate") {
      request.preallocate = true;
    } else {
      options.push_back(word);
    }
  }
  request.spec.apply(options);
  return request;
}

Exports::Growth parse_growth(std::string_view text) {
  if (text == "auto") return {};
  const bool is_relative = text.starts_with('+');
  return {to_size(text.substr(is_relative ? 1 : 0), 0, INT64_MAX), is_relative};
}

void list_commands(tree::Directory& out, Exports& exports) {
  ExportCommands& commands = exports.commands();
  Freezes& freezes = exports.freezes();
  out.slow_action("add",
                  usage_of("NAME TARGET [--size=SIZE] [--from=EXPORT] [--preallocate] [OPTION]..."),
                  [&exports](const std::string& text, const Done& done) {
                    exports.add(parse_add_request(text), done);
                  });
  out.slow_action("set", usage_of("NAME OPTION..."),
                  [&commands](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2);
                    commands.set(words[0], std::span(words).subspan(1), done);
                  });
  out.slow_action("remove", usage_of("NAME [force] [delete]"),
                  [&commands](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 1, 3);
                    const auto flags = flags_in(words, 1, {"force", "delete"});
                    const bool force = flags.contains("force");
                    using enum ExportCommands::Removal;
                    flags.contains("delete")
                        ? commands.erase(words[0], force, done)
                        : commands.remove(words[0], force ? forced : if_unused, done);
                  });
  out.slow_action("rename", usage_of("NAME NEW-NAME"),
                  [&commands](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2, 2);
                    commands.rename(words[0], words[1], done);
                  });
  out.slow_action("resize", usage_of("NAME [+]SIZE|auto"),
                  [&exports](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2, 2);
                    const std::string action = "cannot resize " + printable(words[0]);
                    exports.resize(available(exports, words[0], action), parse_growth(words[1]),
                                   done);
                  });
  out.slow_action(
      "accept", usage_of("NAME [HOST]"), [&exports](const std::string& text, const Done& done) {
        const Words words = words_in(text, 1, 2);
        const std::string action = "cannot accept the hosts of " + printable(words[0]);
        const auto exported = available(exports, words[0], action).exported;
        exported->volume->accept_hosts(
            words.size() > 1 ? words[1] : "", [exported, done](const Error* error) {
              if (error == nullptr)
                log::warning("export {}: an operator accepts its refused hosts", exported->name);
              done(error);
            });
      });
  list_move_commands(out, exports.moves());
  list_snapshot_commands(out, exports.snapshots());
  out.leased_action("freeze", usage_of("ID SECONDS EXPORT..."),
                    [&freezes](const std::string& text, Done done) {
                      const Words words = words_in(text, 3);
                      return freezes.begin(words[0], std::span(words).subspan(2),
                                           to_timeout(words[1]), std::move(done));
                    });
  out.action("thaw", usage_of("ID"), [&freezes](const std::string& id) { freezes.thaw(id); });
}

}  // namespace farblk
