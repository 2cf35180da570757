#include "client/commands/watching/terminal.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>

#include <array>
#include <csignal>
#include <cstdio>

#include "client/commands/commands.h"
#include "client/commands/table.h"
#include "core/text.h"

namespace farblk::cli {

Terminal::Terminal(bool plain) : full_screen_(!plain && isatty(STDOUT_FILENO) != 0) {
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

void Terminal::show(std::string frame) {
  const bool is_first = frame_.empty();
  frame_ = std::move(frame);
  full_screen_ ? draw() : print(is_first ? frame_ : "\n" + frame_);
}

void Terminal::draw() const {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0) size = {24, 80};
  auto lines = split(frame_, '\n');
  lines.resize(size.ws_row);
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
    if (sources[1].revents != 0 && !take_key()) return false;
  }
  return true;
}

bool Terminal::take_signal() const {
  signalfd_siginfo signal{};
  if (read(signals_.get(), &signal, sizeof signal) != sizeof signal || signal.ssi_signo != SIGWINCH)
    return false;
  if (full_screen_) draw();
  return true;
}

bool Terminal::take_key() {
  char key = 0;
  return read(STDIN_FILENO, &key, 1) == 1 && key != 'q' && key != 'Q';
}

}  // namespace farblk::cli
