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

Programs::Census Programs::take_census(std::string_view path, int depth) const {
  Census census;
  for (const std::string& socket : is_chosen() ? std::vector{chosen_} : find_control_sockets()) {
    try {
      census.answers.push_back({socket, read_tree(socket, path, depth)});
    } catch (const Error& error) {
      census.silent.push_back({socket, error.code(), error.what(), std::current_exception()});
    }
  }
  return census;
}

std::vector<Programs::Answer> Programs::read(std::string_view path, int depth) const {
  Census census = take_census(path, depth);
  std::exception_ptr missing;
  for (const Census::Silence& one : census.silent) {
    if (is_chosen()) std::rethrow_exception(one.error);
    if (one.code == ECONNREFUSED) continue;  // A killed program has left its socket behind.
    if (one.code != ENOENT && one.code != ENOTDIR) log::warning("{}", one.message);
    missing = one.error;
  }
  if (!census.answers.empty()) return std::move(census.answers);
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
