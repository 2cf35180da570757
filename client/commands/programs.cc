#include "client/commands/programs.h"

#include <fmt/format.h>

#include <optional>

#include "core/log.h"
#include "core/process/locations.h"
#include "core/text.h"

namespace farblk::cli {

Programs::Programs(Options& options) {
  options.text("control", "SOCKET", "the program's control socket (default: look for running ones)",
               chosen_);
}

std::vector<Programs::Answer> Programs::read(std::string_view path, int depth) const {
  if (!chosen_.empty()) return {{chosen_, read_tree(chosen_, path, depth)}};
  std::vector<Answer> answers;
  std::exception_ptr missing;
  for (const std::string& socket : find_control_sockets()) {
    try {
      answers.push_back({socket, read_tree(socket, path, depth)});
    } catch (const Error& error) {
      // A killed program leaves its socket behind, which is no news.
      if (error.code() == ECONNREFUSED) continue;
      if (error.code() != ENOENT && error.code() != ENOTDIR) log::warning("{}", error.what());
      missing = std::current_exception();
    }
  }
  if (!answers.empty()) return answers;
  if (missing) std::rethrow_exception(missing);
  throw Error(ECONNREFUSED, "no farblkd or mapping is running",
              "there is no live control socket in " + runtime_folder(),
              "name one with --control, or run this as the program's user");
}

Programs::Answer Programs::read_one(std::string_view path, int depth) const {
  std::vector<Answer> answers = read(path, depth);
  if (answers.size() == 1) return std::move(answers.front());
  std::string sockets;
  for (const Answer& answer : answers) sockets += (sockets.empty() ? "" : ", ") + answer.socket;
  throw Error(
      ENOTUNIQ,
      path.empty() ? "several programs are running" : "several programs have " + printable(path),
      sockets, "choose one with --control");
}

}  // namespace farblk::cli
