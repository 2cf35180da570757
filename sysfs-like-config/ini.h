// Reads INI files as people really save them. It knows no key: see options.h for that.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace farblk {

struct IniEntry {
  std::string key;    // In lower case, with "-" for "_", and without a leading "--".
  std::string value;  // Without quotes or a comment.
  std::string place;  // "FILE:LINE".
};

// [Export.VM1] has the kind "export" and the name "VM1".
struct IniSection {
  std::string kind;
  std::string name;
  std::string place;
  std::vector<IniEntry> entries;
};

// The first section, always present and of no kind, holds what comes before any heading. Throws an
// Error that starts with the place. `file_name` is only for messages.
std::vector<IniSection> parse_ini(std::string_view text, const std::string& file_name);
std::vector<IniSection> read_ini(const std::string& path);

// The candidate that `word` is a slip for, if any. Never one that destroys something, since people
// follow such a hint without thinking.
std::optional<std::string> likely_meant(std::string_view word,
                                        const std::vector<std::string>& candidates);

}  // namespace farblk
