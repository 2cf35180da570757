#include "client/commands/administering/daemon_link.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/text.h"

namespace farblk::cli {

const std::string& DaemonLink::socket() {
  if (!socket_.empty()) return socket_;
  try {
    return socket_ = programs_.read_one("manage", 0).socket;
  } catch (const Error& error) {
    if (error.code() != ENOENT) throw;
    throw Error(ENOENT, "cannot find a farblkd that can do this",
                "only mappings answer, or a daemon from before this command",
                "run it on the server, and restart farblkd after an upgrade");
  }
}

Fd DaemonLink::command(std::string_view action, const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    if (!word.empty() && word.find('\n') == std::string::npos && trim(word) == word) continue;
    throw UsageError(fmt::format("bad argument '{}'", printable(word)),
                     "it is empty, has a line break, or has white space at an end");
  }
  return write_attribute(socket(), fmt::format("manage/{}", action),
                         fmt::to_string(fmt::join(words, "\n")));
}

std::vector<Folder> DaemonLink::exports() {
  return Folder(read_tree(socket(), "exports", 2)).at("exports").children();
}

}  // namespace farblk::cli
