// Logging from any thread. Every line is made printable, and each call site is rate-limited.
#pragma once

#include <fmt/format.h>

#include "farblk/error.h"

namespace farblk::log {

// Starts each line on standard error, unless that leads to the journal.
void set_program_name(std::string_view name);
void write(LogLevel level, fmt::string_view format, fmt::format_args arguments);

template <class... T>
void at(LogLevel level, fmt::format_string<T...> format, T&&... arguments) {
  write(level, format, fmt::make_format_args(arguments...));
}
template <class... T>
void error(fmt::format_string<T...> format, T&&... arguments) {
  write(LogLevel::error, format, fmt::make_format_args(arguments...));
}
template <class... T>
void warning(fmt::format_string<T...> format, T&&... arguments) {
  write(LogLevel::warning, format, fmt::make_format_args(arguments...));
}
template <class... T>
void info(fmt::format_string<T...> format, T&&... arguments) {
  write(LogLevel::info, format, fmt::make_format_args(arguments...));
}
template <class... T>
void debug(fmt::format_string<T...> format, T&&... arguments) {
  write(LogLevel::debug, format, fmt::make_format_args(arguments...));
}

}  // namespace farblk::log
