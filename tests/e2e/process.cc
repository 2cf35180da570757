#include "tests/e2e/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>

#include "core/system.h"
#include "farblk/error.h"

namespace farblk::e2e {

Process::Process(Words argv, std::string stem) : argv_(std::move(argv)), stem_(std::move(stem)) {
  std::vector<char*> pointers;
  pointers.reserve(argv_.size() + 1);
  for (std::string& word : argv_) pointers.push_back(word.data());
  pointers.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  constexpr int kFlags = O_WRONLY | O_CREAT | O_TRUNC;
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, (stem_ + ".out").c_str(), kFlags, 0600);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, (stem_ + ".err").c_str(), kFlags, 0600);
  const int error = posix_spawnp(&pid_, pointers[0], &files, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw Error(error, "cannot run " + argv_[0]);
}

Process::~Process() {
  if (status_) return;
  kill(pid_, SIGKILL);
  reap(0);
}

bool Process::reap(int flags) {
  int status = 0;
  if (!status_ && waitpid(pid_, &status, flags) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  }
  return status_.has_value();
}

std::string Process::first_line() {
  for (;; usleep(10'000)) {
    const bool exited = reap(WNOHANG);
    const std::string text = output();
    if (const auto end = text.find('\n'); end != std::string::npos) return text.substr(0, end);
    if (exited) throw std::runtime_error("did not start: " + transcript());
  }
}

int Process::wait() { return reap(0) ? *status_ : -1; }

int Process::stop() {
  if (!status_) kill(pid_, SIGTERM);
  return wait();
}

std::string Process::output() const { return read_file(stem_ + ".out").value_or(""); }

std::string Process::transcript() const {
  std::string text;
  for (const std::string& word : argv_) text += word + " ";
  return text + "\n" + output() + read_file(stem_ + ".err").value_or("");
}

}  // namespace farblk::e2e
