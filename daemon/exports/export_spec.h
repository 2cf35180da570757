// An export as the operator describes it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "block/filters/throttle.h"
#include "core/net/access_rule.h"
#include "sysfs-like-config/ini.h"

namespace farblk {

inline constexpr std::string_view kSessionNameMark = "%SESSNAME%";
inline constexpr std::string_view kExportOptions =
    "ro, shared, direct, sync, no-trim, allow=RULE, allow-ro=RULE, id=TEXT, sector-size=N, "
    "format=raw, on-full=wait|fail, iops=N, bps=SIZE and burst=SECONDS";

// The parsers throw an Error that shows the right form.
struct ExportSpec {
  std::string name;
  std::string target;  // A path or a URI; for a search path, the folder.
  bool read_only = false;
  bool shared = false;
  bool direct = false;
  std::string id;
  AccessRules access;
  std::uint32_t sector_size = 0;  // 0: whatever the storage has.
  bool no_trim = false;
  RateLimits limits;
  bool sync = false;
  bool is_raw = false;  // The operator's word, whatever the disk's first bytes look like.
  bool waits_for_room = true;

  static ExportSpec parse(std::string_view text);              // NAME=TARGET[,OPTION]...
  static ExportSpec parse_search_path(std::string_view text);  // FOLDER[,OPTION]...
  static ExportSpec from_section(const IniSection& section);   // [export.NAME]

  // Each word is one or more options. `allow=` options take the place of the present ones, and so
  // do `allow-ro=` options. Returns whether there were any.
  bool apply(std::span<const std::string> words);
  std::vector<std::string> option_words() const;  // For apply().
  void check() const;

  void move_to(const std::string& new_target);      // It drops the options that do not apply there.
  void take_live_options(const ExportSpec& other);  // Those that change without opening anything.
  // Whether the two differ only in those.
  bool is_opened_like(const ExportSpec& other) const;
  bool operator==(const ExportSpec&) const = default;
};

}  // namespace farblk
