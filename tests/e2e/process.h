#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

namespace farblk::e2e {

using Words = std::vector<std::string>;

// A child whose output goes to STEM.out and STEM.err. It never outlives this object.
class Process {
 public:
  Process(Words argv, std::string stem);
  Process(const Process&) = delete;
  ~Process();

  // The first line of its output, once there is one. Throws if it exits before that.
  std::string first_line();
  int wait();  // The exit status, or 128 plus the signal that ended it.
  int stop();  // Sends SIGTERM and waits.
  std::string output() const;
  std::string transcript() const;  // The command and all that it printed.

 private:
  bool reap(int flags);

  Words argv_;
  std::string stem_;
  pid_t pid_ = 0;
  std::optional<int> status_;
};

}  // namespace farblk::e2e
