#include "core/log.h"

#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <optional>

#include "core/log_audience.h"
#include "core/log_folding.h"
#include "core/outlet.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr unsigned kLinesPerWindow = 50;
constexpr std::chrono::seconds kWindow{5};

struct CallSite {
  std::chrono::steady_clock::time_point window_start;
  unsigned lines = 0;
};

// The variable is inherited, so it counts only if it names our own standard error.
bool stderr_is_journal() {
  const char* stream = secure_getenv("JOURNAL_STREAM");
  struct stat status{};
  return stream != nullptr && fstat(STDERR_FILENO, &status) == 0 &&
         fmt::format("{}:{}", status.st_dev, status.st_ino) == stream;
}

struct Logger {
  std::atomic<LogLevel> level = LogLevel::info;
  std::mutex mutex;
  std::string program = "farblk";
  bool journal = stderr_is_journal();
  std::function<void(LogLevel, std::string_view)> handler;
  std::map<const char*, CallSite> sites;
  log::Folding folding;
  std::optional<Outlet> background;
  unsigned lines_lost = 0;  // Since the last one that the outlet took.
};

Logger& logger() {
  static auto* const instance = new Logger;  // Never freed: threads may log during exit.
  return *instance;
}

// Not through stdio, whose lock a stuck write would hold while exit() needs it.
void write_to_stderr(const std::string& line) { write_all(STDERR_FILENO, line); }

std::string_view label(LogLevel level) {
  if (level == LogLevel::error) return "error: ";
  return level == LogLevel::warning ? "warning: " : "";
}

// These three need the logger's mutex.
void emit_line(Logger& out, LogLevel level, std::string text) {
  if (out.lines_lost != 0) {
    text += fmt::format(" ({} lines were lost, since nobody read the log)", out.lines_lost);
  }
  if (out.handler) {
    out.handler(level, text);
    return;
  }
  const std::string line = out.journal ? fmt::format("<{}>{}\n", static_cast<int>(level), text)
                                       : fmt::format("{}: {}{}\n", out.program, label(level), text);
  if (!out.background) return write_to_stderr(line);
  out.lines_lost = out.background->write(line) ? 0 : out.lines_lost + 1;
}

void emit_summaries(Logger& out, std::vector<log::Folding::Summary> summaries) {
  for (auto& [level, text] : summaries) emit_line(out, level, std::move(text));
}

void emit_within_limit(Logger& out, CallSite& site, LogLevel level, std::string text) {
  if (const auto now = std::chrono::steady_clock::now(); now - site.window_start > kWindow) {
    if (site.lines > kLinesPerWindow)
      text += fmt::format(" ({} similar lines were dropped)", site.lines - kLinesPerWindow);
    site = {.window_start = now};
  }
  if (++site.lines <= kLinesPerWindow) emit_line(out, level, std::move(text));
}

}  // namespace

void set_log_level(LogLevel level) { logger().level = level; }

void set_log_handler(std::function<void(LogLevel, std::string_view)> handler) {
  const std::lock_guard lock(logger().mutex);
  logger().handler = std::move(handler);
}

void log::set_program_name(std::string_view name) {
  const std::lock_guard lock(logger().mutex);
  logger().program = name;
}

void log::write_in_background() {
  const std::lock_guard lock(logger().mutex);
  if (logger().background) return;
  logger().background.emplace(write_to_stderr);
  (void)std::atexit(drain);
}

void log::drain() {
  Logger& out = logger();
  {
    const std::lock_guard lock(out.mutex);
    if (!out.background) return;
    emit_summaries(out, out.folding.take_all(std::chrono::steady_clock::now()));
  }
  out.background->drain(std::chrono::seconds(1));
}

void log::report_repeats() {
  Logger& out = logger();
  const std::lock_guard lock(out.mutex);
  emit_summaries(out, out.folding.take_due(std::chrono::steady_clock::now()));
}

void log::relay_warning(std::string_view text) {
  const std::lock_guard lock(logger().mutex);
  emit_line(logger(), LogLevel::warning, printable(text));
}

bool log::is_enabled(LogLevel level) {
  return level <= logger().level.load(std::memory_order_relaxed);
}

void log::write(LogLevel level, fmt::string_view format, fmt::format_args arguments) {
  Logger& out = logger();
  const bool is_complaint = level <= LogLevel::warning;
  if (level > out.level && !is_complaint) return;
  std::string text = printable(fmt::vformat(format, arguments));
  if (is_complaint) Transcript::add(text);
  if (level > out.level) return;
  // Whoever debugs, or has just given a command, looks for each line.
  const bool may_fold = out.level != LogLevel::debug && !Transcript::is_kept();

  const std::lock_guard lock(out.mutex);
  const auto now = std::chrono::steady_clock::now();
  emit_summaries(out, out.folding.take_due(now));
  if (may_fold && !out.folding.admit(level, text, now)) return;
  emit_within_limit(out, out.sites[format.data()], level, std::move(text));
}

}  // namespace farblk
