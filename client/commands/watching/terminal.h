#pragma once

#include <termios.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>

#include "core/fd.h"

namespace farblk::cli {

// Shows one frame after another: in place on a terminal, which is left as it was found, and one
// below the other anywhere else. On a terminal, the user can scroll and type a filter.
class Terminal {
 public:
  using Frame = std::function<std::string(const std::string& filter)>;

  Terminal(bool plain, std::string filter);
  Terminal(const Terminal&) = delete;
  Terminal& operator=(const Terminal&) = delete;
  ~Terminal();

  bool is_full_screen() const { return full_screen_; }
  void show(Frame frame);
  // Returns false as soon as the user has had enough.
  bool pause(std::chrono::milliseconds time);

 private:
  void draw();
  bool take_signal();
  bool take_keys();
  bool take_key(std::string_view key);
  void edit_filter(std::string_view key);

  bool full_screen_;
  std::optional<termios> keyboard_;  // Its earlier settings, if we read it.
  Fd signals_;
  Frame frame_;
  std::string filter_;
  bool is_typing_filter_ = false;
  std::ptrdiff_t first_line_ = 0, page_ = 1;
};

}  // namespace farblk::cli
