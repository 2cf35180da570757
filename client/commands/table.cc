#include "client/commands/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "core/text.h"

namespace farblk::cli {
namespace {

// Padding by fmt counts the columns that a character takes, which no byte count gives.
std::size_t columns_of(std::string_view text) {
  const std::size_t room = 2 * text.size() + 1;
  return room - (fmt::formatted_size("{:{}}", text, room) - text.size());
}

// The end of a path or a name often tells the most.
std::string shortened(std::string_view text, std::size_t columns) {
  if (columns_of(text) <= columns) return std::string(text);
  const std::string head = std::string(clip(text, (columns - 2) / 3)) + "..";
  while (columns_of(text) > columns - columns_of(head)) {
    text.remove_prefix(1);
    while (!text.empty() && (static_cast<unsigned char>(text[0]) & 0xc0) == 0x80)
      text.remove_prefix(1);
  }
  return head + std::string(text);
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

std::string Table::text(std::size_t most_columns) const {
  std::vector<std::size_t> widths(to_the_right_.size());
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], columns_of(row[i]));
  }
  while (std::reduce(widths.begin(), widths.end()) + 2 * (widths.size() - 1) > most_columns) {
    // The first column has the names, which people need whole, so it counts as narrower.
    const auto widest = std::ranges::max_element(widths, {}, [&](const std::size_t& width) {
      return &width == widths.data() ? width / 2 : width;
    });
    if (*widest <= 4) break;
    --*widest;
  }
  std::string text;
  for (const auto& row : rows_) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = shortened(row[i], widths[i]);
      const std::string padding(widths[i] - columns_of(cell), ' ');
      text += (to_the_right_[i] ? padding + cell : cell + padding) + "  ";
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

std::string wrap(std::string_view text, std::size_t columns) {
  std::string lines;
  for (std::string_view indent; !text.empty(); indent = "  ") {
    std::string_view line = clip(text, columns - indent.size());
    if (const std::size_t gap = text.rfind(' ', line.size());
        line.size() < text.size() && gap != std::string_view::npos && gap != 0)
      line = line.substr(0, gap);
    lines.append(indent).append(line).append("\n");
    text = trim(text.substr(line.size()));
  }
  return lines;
}

std::string_view clip(std::string_view text, std::size_t columns) {
  while (columns_of(text) > columns) {
    while ((static_cast<unsigned char>(text.back()) & 0xc0) == 0x80) text.remove_suffix(1);
    text.remove_suffix(1);
  }
  return text;
}

}  // namespace farblk::cli
