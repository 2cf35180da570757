#include "daemon/exports/command_tree.h"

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

bool is_forced(const Words& words, std::size_t place) {
  if (words.size() <= place) return false;
  if (words[place] == "force") return true;
  throw Error(EINVAL, fmt::format("bad value '{}'", printable(words[place])), "expected 'force'");
}

std::string usage_of(std::string_view lines) {
  return fmt::format("Usage, with a line for each word: {}", lines);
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
  out.slow_action("remove", usage_of("NAME [force]"),
                  [&commands](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 1, 2);
                    using enum ExportCommands::Removal;
                    commands.remove(words[0], is_forced(words, 1) ? forced : if_unused, done);
                  });
  out.slow_action("create_snapshot", usage_of("EXPORT NAME"),
                  [&commands](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2, 2);
                    commands.create_snapshot(words[0], words[1], done);
                  });
  out.slow_action("delete_snapshot", usage_of("EXPORT NAME [force]"),
                  [&commands](const std::string& text, const Done& done) {
                    const Words words = words_in(text, 2, 3);
                    commands.delete_snapshot(words[0], words[1], is_forced(words, 2), done);
                  });
  out.leased_action("freeze", usage_of("ID SECONDS EXPORT..."),
                    [&freezes](const std::string& text, Done done) {
                      const Words words = words_in(text, 3);
                      return freezes.begin(words[0], std::span(words).subspan(2),
                                           to_timeout(words[1]), std::move(done));
                    });
  out.action("thaw", usage_of("ID"), [&freezes](const std::string& id) { freezes.thaw(id); });
}

}  // namespace farblk
