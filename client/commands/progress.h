#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace farblk::cli {

// Tells on standard error how far a long job is: in one line on a terminal, and elsewhere in a line
// of the log every few seconds.
class Progress {
 public:
  Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  void show(std::string_view activity, std::uint64_t done_bytes, std::uint64_t left_bytes);
  void clear();  // Before anything else is printed.

 private:
  using Clock = std::chrono::steady_clock;

  bool is_on_terminal_, has_line_ = false;
  Clock::time_point shown_at_ = Clock::now();
  std::uint64_t shown_bytes_ = 0;
};

}  // namespace farblk::cli
