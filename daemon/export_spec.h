// An export as the operator describes it.
#pragma once

#include <string>
#include <vector>

#include "daemon/access_rule.h"
#include "sysfs-like-config/ini.h"

namespace farblk {

inline constexpr std::string_view kSessionNameMark = "%SESSNAME%";

// The three parsers throw an Error that shows the right form.
struct ExportSpec {
  std::string name;
  std::string target;  // A path or an NBD URI; for a search path, the folder.
  bool read_only = false;
  bool shared = false;
  bool direct = false;
  std::string id;
  std::vector<AccessRule> allow;
  std::uint32_t sector_size = 0;  // 0: whatever the storage has.

  static ExportSpec parse(std::string_view text);              // NAME=TARGET[,OPTION]...
  static ExportSpec parse_search_path(std::string_view text);  // FOLDER[,OPTION]...
  static ExportSpec from_section(const IniSection& section);   // [export.NAME]

  bool operator==(const ExportSpec&) const = default;
};

}  // namespace farblk
