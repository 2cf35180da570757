#pragma once

#include <string>
#include <vector>

namespace farblk::cli {

// Text in aligned columns.
class Table {
 public:
  // A heading that starts with ">" has its column aligned to the right.
  explicit Table(std::vector<std::string> headings);

  void add(std::vector<std::string> cells);  // Any text. An empty cell shows as "-".
  std::string text() const;

 private:
  std::vector<bool> to_the_right_;
  std::vector<std::vector<std::string>> rows_;
};

std::string format_count(double count);                // "950", "12.3k", "1.20M".
std::string format_latency(double nanoseconds);        // "85.0 us", "1.20 ms".
std::string format_throughput(double bytes_a_second);  // "1.5 GiB/s".
// As much of printable `text` as takes at most `columns` on a terminal.
std::string_view clip(std::string_view text, std::size_t columns);

}  // namespace farblk::cli
