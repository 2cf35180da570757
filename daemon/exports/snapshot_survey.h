// Brings the snapshots on record in line with those that an export's disk has. The disk is the
// truth: a crash, a lost state directory or another gateway may have left the records behind.
#pragma once

#include <deque>

#include "daemon/exports/export_commands.h"

namespace farblk {

// Destroying it cancels it, which `done` may do. Failures are logged.
class SnapshotSurvey {
 public:
  SnapshotSurvey(const ExportParts& parts, ExportCommands& commands, const ExportEntry& origin,
                 std::function<void(bool is_complete)> done);

 private:
  std::vector<std::string> snapshots_on_record() const;
  void compare(const ExportEntry& origin, const std::vector<FoundSnapshot>& found);
  void take_up(const ExportEntry& origin, const FoundSnapshot& found);
  void check_label(const ExportEntry& origin, const ExportEntry& snapshot,
                   const FoundSnapshot& found);
  void mend_next();

  const ExportParts& parts_;
  ExportCommands& commands_;
  const std::string name_;
  std::function<void(bool)> done_;
  std::deque<std::function<void(const Done&)>> mendings_;
  Offloader disk_calls_;
  Lifeline lifeline_;
};

}  // namespace farblk
