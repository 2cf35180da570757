// Logging from any thread. Every line is made printable, repeats are folded, and each call site is
// rate-limited.
#pragma once

#include <fmt/format.h>

#include <utility>

#include "farblk/error.h"

namespace farblk::log {

// Starts each line on standard error, unless that leads to the journal.
void set_program_name(std::string_view name);
// From now on, a reader of standard error that stops reading holds up no thread. Throws.
void write_in_background();
// Gives the reader a moment to take the last lines. exit() does this by itself.
void drain();
// Sums up the folded repeats that are due. Every line does so too, but there may be no next line.
void report_repeats();
// Prints what another program has warned about on our behalf, whatever the level and the limits.
void relay_warning(std::string_view text);
bool is_enabled(LogLevel level);
void write(LogLevel level, fmt::string_view format, fmt::format_args arguments);

template <class... T>
void at(LogLevel level, fmt::format_string<T...> format, T&&... arguments) {
#if FMT_VERSION >= 100000
  write(level, format.get(), fmt::make_format_args(arguments...));
#else  // Debian 12's has only the conversion, which later ones deprecate.
  write(level, format, fmt::make_format_args(arguments...));
#endif
}
template <class... T>
void error(fmt::format_string<T...> format, T&&... arguments) {
  at<T...>(LogLevel::error, format, std::forward<T>(arguments)...);
}
template <class... T>
void warning(fmt::format_string<T...> format, T&&... arguments) {
  at<T...>(LogLevel::warning, format, std::forward<T>(arguments)...);
}
template <class... T>
void info(fmt::format_string<T...> format, T&&... arguments) {
  at<T...>(LogLevel::info, format, std::forward<T>(arguments)...);
}
template <class... T>
void debug(fmt::format_string<T...> format, T&&... arguments) {
  at<T...>(LogLevel::debug, format, std::forward<T>(arguments)...);
}

}  // namespace farblk::log
