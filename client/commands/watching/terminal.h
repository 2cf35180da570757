#pragma once

#include <termios.h>

#include <chrono>
#include <optional>
#include <string>

#include "core/fd.h"

namespace farblk::cli {

// Shows one frame after another: in place on a terminal, which is left as it was found, and one
// below the other anywhere else.
class Terminal {
 public:
  explicit Terminal(bool plain);
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  bool is_full_screen() const { return full_screen_; }
  void show(std::string frame);
  // Returns false as soon as the user has had enough.
  bool pause(std::chrono::milliseconds time);

 private:
  void draw() const;
  bool take_signal() const;
  static bool take_key();

  bool full_screen_;
  std::optional<termios> keyboard_;  // Its earlier settings, if we read it.
  Fd signals_;
  std::string frame_;
};

}  // namespace farblk::cli
