#include "sysfs-like-config/ini.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <numeric>
#include <utility>

#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr std::size_t kNowhere = std::string_view::npos;

bool starts_comment(char c) { return c == '#' || c == ';'; }

void require_only_comment(std::string_view rest, const std::string& place) {
  rest = trim(rest);
  if (rest.empty() || starts_comment(rest[0])) return;
  throw Error(EINVAL, place, fmt::format("unexpected text '{}'", printable(rest)),
              "start a comment with #");
}

// A comment after a value needs white space before it, so that a path may contain # or ;.
std::string parse_ini_value(std::string_view raw, const std::string& place) {
  const std::string_view text = trim(raw);
  if (text.starts_with('"') || text.starts_with('\'')) {
    const std::size_t end = text.find(text[0], 1);
    if (end == kNowhere) throw Error(EINVAL, place, "the closing quote is missing");
    require_only_comment(text.substr(end + 1), place);
    return std::string(text.substr(1, end - 1));
  }
  for (std::size_t i = 1; i < raw.size(); ++i) {
    if (!starts_comment(raw[i])) continue;
    const std::string_view value = trim(raw.substr(0, i));
    if (value.empty() || !raw.substr(0, i).ends_with(value)) return std::string(value);
  }
  return std::string(text);
}

IniSection parse_heading(std::string_view line, const std::string& place) {
  const std::size_t end = line.find(']');
  if (end == kNowhere) throw Error(EINVAL, place, "the ] is missing");
  require_only_comment(line.substr(end + 1), place);
  const std::string_view heading = trim(line.substr(1, end - 1));
  const std::size_t gap = std::min(heading.find_first_of(". \t"), heading.size());
  if (gap == 0) throw Error(EINVAL, place, "the section has no name");
  std::string_view name = trim(heading.substr(gap));
  if (name.starts_with('.')) name = trim(name.substr(1));
  if (name.size() >= 2 && name.front() == '"' && name.back() == '"') {
    name = name.substr(1, name.size() - 2);
  }
  return {.kind = to_lower(heading.substr(0, gap)), .name = std::string(name), .place = place};
}

IniEntry parse_assignment(std::string_view line, const std::string& place) {
  const std::size_t equals = line.find('=');
  if (equals == kNowhere || equals == 0) {
    throw Error(EINVAL, place, fmt::format("cannot understand '{}'", printable(line.substr(0, 80))),
                "write KEY = VALUE");
  }
  std::string key = to_lower(trim(line.substr(0, equals)));
  std::ranges::replace(key, '_', '-');
  if (key.starts_with("--")) key.erase(0, 2);
  return {std::move(key), parse_ini_value(line.substr(equals + 1), place), place};
}

std::string_view take_line(std::string_view& text) {
  const std::size_t end = std::min(text.find_first_of("\r\n"), text.size());
  const std::string_view line = text.substr(0, end);
  text.remove_prefix(end);
  text.remove_prefix(text.starts_with("\r\n") ? 2 : std::min<std::size_t>(text.size(), 1));
  return line;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i <= to.size(); ++i) {
      const std::size_t replaced = diagonal + (c == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::vector<IniSection> parse_ini(std::string_view text, const std::string& file_name) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::vector<IniSection> sections{{.place = printable(file_name)}};
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = trim(take_line(text));
    const std::string place = fmt::format("{}:{}", sections.front().place, number);
    if (line.find('\0') != kNowhere) {
      throw Error(EINVAL, place, "this is UTF-16, or not text at all", "save the file as UTF-8");
    }
    if (line.empty() || starts_comment(line[0])) continue;
    if (line[0] == '[') {
      sections.push_back(parse_heading(line, place));
    } else {
      sections.back().entries.push_back(parse_assignment(line, place));
    }
  }
  return sections;
}

std::vector<IniSection> read_ini(const std::string& path) {
  return parse_ini(read_named_file(path), path);
}

std::optional<std::string> likely_meant(std::string_view word,
                                        const std::vector<std::string>& candidates) {
  constexpr std::array<std::string_view, 8> kDestructive{"remove", "delete",    "rollback", "unmap",
                                                         "resume", "overwrite", "force",    "keep"};
  word = word.substr(0, 64);
  const auto distance = [&](const std::string& candidate) -> std::size_t {
    if (word.size() >= 3 && candidate.starts_with(word)) return 1;
    const std::size_t edits = edit_distance(word, candidate);
    return edits == 2 && std::ranges::is_permutation(word, candidate)
               ? 1
               : edits;  // Two letters swapped.
  };
  const auto best = std::ranges::min_element(candidates, {}, distance);
  if (best == candidates.end() || distance(*best) > word.size() / 3 ||
      std::ranges::count(kDestructive, *best) != 0)
    return std::nullopt;
  return *best;
}

}  // namespace farblk
