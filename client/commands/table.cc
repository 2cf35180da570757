#include "client/commands/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"

namespace farblk::cli {
namespace {

// Padding by fmt counts the columns that a character takes, which no byte count gives.
std::size_t columns_of(std::string_view text) {
  const std::size_t room = 2 * text.size() + 1;
  return room - (fmt::formatted_size("{:{}}", text, room) - text.size());
}

std::string three_digits(double value, std::string_view unit) {
  return fmt::format("{:.{}f}{}", value, value < 10 ? 2 : value < 100 ? 1 : 0, unit);
}

}  // namespace

Table::Table(std::vector<std::string> headings) {
  for (std::string& heading : headings) {
    to_the_right_.push_back(heading.starts_with('>'));
    if (to_the_right_.back()) heading.erase(0, 1);
  }
  rows_.push_back(std::move(headings));
}

void Table::add(std::vector<std::string> cells) {
  cells.resize(to_the_right_.size());
  for (std::string& cell : cells) cell = cell.empty() ? "-" : printable(cell);
  rows_.push_back(std::move(cells));
}

std::string Table::text() const {
  std::vector<std::size_t> widths(to_the_right_.size());
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], columns_of(row[i]));
  }
  std::string text;
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - columns_of(row[i]), ' ');
      text += (to_the_right_[i] ? padding + row[i] : row[i] + padding) + "  ";
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text;
}

std::string format_count(double count) {
  if (count < 1e3) return fmt::format("{:.0f}", count);
  return count < 1e6 ? three_digits(count / 1e3, "k") : three_digits(count / 1e6, "M");
}

std::string format_latency(double nanoseconds) {
  if (nanoseconds < 1e6) return three_digits(nanoseconds / 1e3, " us");
  if (nanoseconds < 1e9) return three_digits(nanoseconds / 1e6, " ms");
  return three_digits(nanoseconds / 1e9, " s");
}

std::string format_throughput(double bytes_a_second) {
  return format_size(static_cast<std::uint64_t>(bytes_a_second)) + "/s";
}

std::string_view clip(std::string_view text, std::size_t columns) {
  while (columns_of(text) > columns) {
    while ((static_cast<unsigned char>(text.back()) & 0xc0) == 0x80) text.remove_suffix(1);
    text.remove_suffix(1);
  }
  return text;
}

}  // namespace farblk::cli
