#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/commands/administering/daemon_link.h"
#include "core/log.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

// Returns its exit status, as a shell would give it.
int run_to_its_end(std::vector<std::string> command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  pid_t child = 0;
  if (const int code =
          posix_spawnp(&child, arguments[0], nullptr, nullptr, arguments.data(), environ)) {
    log::error("cannot run {}: {}", command[0], errno_text(code));
    return code == ENOENT ? 127 : 126;
  }
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0)
    throw Error(errno, "cannot wait for " + printable(command[0]));
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

int run_freeze(Invocation& call) {
  DaemonLink daemon(call.options());
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  call.options().value("timeout", "SECONDS", "let writes go on after this long (default: 30)",
                       [&](const std::string& text) { timeout = to_timeout(text); });
  std::vector<std::string> command = call.take_words_after_dashes();
  std::vector<std::string> words = call.parse(1, SIZE_MAX);
  if (command.empty()) call.reject("it needs -- and a command after the exports");

  const std::string id = to_hex(random_uuid());
  words.insert(words.begin(), {id, fmt::format("{}ms", timeout.count())});
  // However this process ends, the connection closes, and the daemon thaws.
  const Fd lease = daemon.command("freeze", words);
  const int status = run_to_its_end(std::move(command));
  try {
    daemon.command("thaw", {id});
  } catch (const Error& error) {
    log::error("the freeze ended early, so do not trust what the command made: {}", error.what());
    return status != 0 ? status : 1;
  }
  return status;
}

}  // namespace farblk::cli
