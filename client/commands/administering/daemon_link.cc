#include "client/commands/administering/daemon_link.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>

#include "core/text.h"

namespace farblk::cli {

namespace {

std::string as_lines(const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (!word.empty() && word.find('\n') == std::string::npos && trim(word) == word) continue;
    throw UsageError(fmt::format("bad argument '{}'", printable(word)),
                     "it is empty, has a line break, or has white space at an end");
  }
  return fmt::to_string(fmt::join(words, "\n"));
}

}  // namespace

const std::string& DaemonLink::socket() {
  if (!socket_.empty()) return socket_;
  try {
    return socket_ = programs_.read_one("manage", 0).socket;
  } catch (const Error& error) {
    if (error.code() != ENOENT) throw;
    throw Error(ECONNREFUSED, "cannot find a farblkd that can do this",
                "only mappings answer, or a daemon from before this command",
                "run it on the server, and restart farblkd after an upgrade");
  }
}

// A script must not take a daemon that lacks the action for a missing export.
std::string DaemonLink::path_of(std::string_view action) {
  std::string path = fmt::format("manage/{}", action);
  const auto actions = read_tree(socket(), "manage", 1);
  if (std::ranges::count(actions, path, &tree::Entry::path) != 0) return path;
  throw Error(EOPNOTSUPP, "the running farblkd cannot do this", "it is from before this command",
              "restart it, to finish the upgrade");
}

Fd DaemonLink::command(std::string_view action, const std::vector<std::string>& words) {
  const std::string text = as_lines(words);
  return write_attribute(socket(), path_of(action), text);
}

std::string DaemonLink::ask(std::string_view question, const std::vector<std::string>& words) {
  const std::string text = as_lines(words);
  return ask_attribute(socket(), path_of(question), text);
}

std::optional<Folder> DaemonLink::find_export(const std::string& name) try {
  if (name.empty()) return std::nullopt;
  const std::string path = "exports/" + tree::entry_name(name);
  return Folder(read_tree(socket(), path, 2)).at(path);
} catch (const Error& error) {
  if (error.code() != ENOENT) throw;
  return std::nullopt;
}

std::vector<Folder> DaemonLink::exports() {
  return Folder(read_tree(socket(), "exports", 2)).at("exports").children();
}

}  // namespace farblk::cli
