#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace farblk::cli {

// Text in aligned columns.
class Table {
 public:
  // A heading that starts with ">" has its column aligned to the right.
  explicit Table(std::vector<std::string> headings);

  void add(std::vector<std::string> cells);  // Any text. An empty cell shows as "-".
  // With `most_columns`, the widest cells lose their middles until the table fits.
  std::string text(std::size_t most_columns = SIZE_MAX) const;
  bool empty() const { return rows_.size() == 1; }

 private:
  std::vector<bool> to_the_right_;
  std::vector<std::vector<std::string>> rows_;
};

std::string format_count(double count);                // "950", "12.3k", "1.20M".
std::string format_latency(double nanoseconds);        // "85.0 us", "1.20 ms".
std::string format_throughput(double bytes_a_second);  // "1.5 GiB/s".
// Breaks printable `text` between words. Further lines are indented, and each has its line end.
std::string wrap(std::string_view text, std::size_t columns);
// As much of printable `text` as takes at most `columns` on a terminal.
std::string_view clip(std::string_view text, std::size_t columns);

}  // namespace farblk::cli
