// What is noted on a snapshot itself, so that a daemon without its record can take it up: another
// gateway, or this one after a crash or the loss of its state directory.
#pragma once

#include <optional>
#include <string>

#include "daemon/exports/export_entry.h"

namespace farblk {

struct SnapshotLabel {
  static SnapshotLabel of(const ExportDefinition& snapshot);
  static std::optional<SnapshotLabel> parse(const std::string& text);  // Empty if it is damaged.
  std::string text() const;

  std::string export_name, disk_id;  // Of its origin, like the next.
  std::uint64_t rewrites = 0;
  std::uint32_t sector_size = 0;
  bool rotates = false;
};

// A snapshot of an export that is open, as it is to be stored. It is tied to that one's disk.
ExportDefinition snapshot_of(const ExportEntry& origin, const std::string& name);
// Otherwise it has stayed behind in a move.
bool lies_beside(const ExportEntry& origin, const ExportDefinition& snapshot);
void tie_to_origin(SnapshotFacts& snapshot, Volume& origin);

}  // namespace farblk
