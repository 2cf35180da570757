#include "client/commands/watching/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>

#include "client/commands/commands.h"
#include "client/commands/table.h"
#include "core/text.h"

namespace farblk::cli {

Terminal::Terminal(bool plain, std::string filter)
    : full_screen_(!plain && isatty(STDOUT_FILENO) != 0), filter_(std::move(filter)) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH}) sigaddset(&set, number);
  signals_.reset(signalfd(-1, &set, SFD_CLOEXEC));
  if (!signals_) throw Error(errno, "cannot watch for signals");
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  if (!full_screen_) return;
  print("\033[?1049h\033[?25l");  // The alternate screen, without a cursor.
  if (termios settings{}; tcgetattr(STDIN_FILENO, &settings) == 0) {
    keyboard_ = settings;
    settings.c_lflag &= ~(ICANON | ECHO);
    settings.c_cc[VSUSP] = _POSIX_VDISABLE;  // The shell would inherit our screen.
    tcsetattr(STDIN_FILENO, TCSANOW, &settings);
  }
}

Terminal::~Terminal() {
  if (keyboard_) tcsetattr(STDIN_FILENO, TCSANOW, &*keyboard_);
  if (full_screen_) (void)std::fputs("\033[?25h\033[?1049l", stdout);
  (void)std::fflush(stdout);
}

void Terminal::show(Frame frame) {
  const bool is_first = !std::exchange(frame_, std::move(frame));
  full_screen_ ? draw() : print((is_first ? "" : "\n") + frame_(filter_));
}

void Terminal::draw() {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0) size = {24, 80};
  const std::string frame = frame_(filter_);
  auto lines = split(frame, '\n');
  lines.pop_back();
  const std::ptrdiff_t count = std::ssize(lines);
  page_ = std::max(size.ws_row - 1, 1);
  first_line_ =
      std::clamp<std::ptrdiff_t>(first_line_, 0, std::max<std::ptrdiff_t>(count - page_, 0));
  lines.erase(lines.begin(), lines.begin() + first_line_);
  lines.resize(page_);
  const std::string footer =
      is_typing_filter_
          ? "filter: " + printable(filter_) + "_"
          : fmt::format("lines {}-{} of {}{}; arrows scroll, / filters, q quits", first_line_ + 1,
                        std::min(first_line_ + page_, count), count,
                        filter_.empty() ? "" : fmt::format(" with '{}'", printable(filter_)));
  lines.emplace_back(footer);
  std::string text = "\033[H";
  for (const std::string_view line : lines)
    text.append("\033[K").append(clip(line, size.ws_col)).append("\n");
  text.pop_back();
  print(text);
}

bool Terminal::pause(std::chrono::milliseconds time) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + time;
  for (; time.count() > 0;
       time = std::chrono::ceil<std::chrono::milliseconds>(end - Clock::now())) {
    std::array<pollfd, 2> sources{
        {{signals_.get(), POLLIN}, {keyboard_ ? STDIN_FILENO : -1, POLLIN}}};
    if (poll(sources.data(), sources.size(), static_cast<int>(time.count())) <= 0) continue;
    if (sources[0].revents != 0 && !take_signal()) return false;
    if (sources[1].revents != 0 && !take_keys()) return false;
  }
  return true;
}

bool Terminal::take_signal() {
  signalfd_siginfo signal{};
  if (read(signals_.get(), &signal, sizeof signal) != sizeof signal || signal.ssi_signo != SIGWINCH)
    return false;
  if (full_screen_) draw();
  return true;
}

// A special key comes as a sequence that begins with ESC, in one piece.
bool Terminal::take_keys() {
  std::array<char, 256> buffer{};
  const ssize_t count = read(STDIN_FILENO, buffer.data(), buffer.size());
  if (count <= 0) return false;
  for (std::string_view keys(buffer.data(), count); !keys.empty();) {
    const bool is_sequence = keys.starts_with("\033[") || keys.starts_with("\033O");
    const std::string_view key = keys.substr(
        0, is_sequence ? std::min(keys.find_first_not_of("0123456789;", 2), keys.size()) + 1 : 1);
    keys.remove_prefix(key.size());
    if (is_typing_filter_) {
      edit_filter(key);
    } else if (!take_key(is_sequence ? key.substr(1) : key)) {
      return false;
    }
  }
  draw();
  return true;
}

bool Terminal::take_key(std::string_view key) {
  const auto is = [key](std::initializer_list<std::string_view> keys) {
    return std::ranges::count(keys, key) != 0;
  };
  if (is({"j", "[B", "OB"})) ++first_line_;
  if (is({"k", "[A", "OA"})) --first_line_;
  if (is({" ", "[6~"})) first_line_ += page_;
  if (is({"b", "[5~"})) first_line_ -= page_;
  if (is({"g", "[H", "OH", "[1~"})) first_line_ = 0;
  if (is({"G", "[F", "OF", "[4~"})) first_line_ = INT32_MAX;
  if (is({"/", "\033"})) filter_.clear();
  is_typing_filter_ = key == "/";
  return !is({"q", "Q"});
}

void Terminal::edit_filter(std::string_view key) {
  first_line_ = 0;
  if (key == "\033") filter_.clear();
  if (key == "\033" || key == "\n" || key == "\r") {
    is_typing_filter_ = false;
  } else if (key == "\177" || key == "\b") {
    if (!filter_.empty()) filter_.pop_back();
  } else if (key.size() == 1) {
    filter_ += key;
  }
}

}  // namespace farblk::cli
