// How the subcommands that manage exports reach farblkd.
#pragma once

#include <optional>
#include "client/commands/program_state.h"

namespace farblk::cli {

class DaemonLink {
 public:
  explicit DaemonLink(Options& options) : programs_(options) {}  // Adds --control.

  // Writes the words to an action in manage/, and returns the connection. See write_attribute().
  Fd command(std::string_view action, const std::vector<std::string>& words);
  std::string ask(std::string_view question, const std::vector<std::string>& words);
  std::vector<Folder> exports();
  std::optional<Folder> find_export(const std::string& name);  // Or a snapshot.

 private:
  const std::string& socket();
  std::string path_of(std::string_view action);

  Programs programs_;
  std::string socket_;
};

}  // namespace farblk::cli
