// The operator's commands for snapshots: what each refuses, and which steps it takes.
#pragma once

#include "daemon/exports/change_runner.h"

namespace farblk {

// Control thread only. Each command throws, or calls its `done` later.
class SnapshotCommands {
 public:
  using Compared = std::function<void(const std::vector<ByteRange>& differences, const Error*)>;

  SnapshotCommands(const ExportParts& parts, ChangeRunner& runner)
      : parts_(parts), runner_(runner), comparers_(parts.control, 4) {}

  void create(const std::string& export_name, const std::string& name, bool rotates,
              const Done& done);
  void erase(const std::string& export_name, const std::string& name, bool force, const Done& done);
  void roll_back(const std::string& export_name, const std::string& name, const Done& done);
  void compare(const std::string& export_name, const std::string& old_name,
               const std::string& new_name, const Compared& done);

  void finish_rollbacks();  // Those that a crash or a failure has cut short. It does not throw.
  void abandon_rollback(const std::string& export_name, const Done& done);  // The disk stays mixed.

 private:
  const ExportEntry& existing(const std::string& export_name, const std::string& name,
                              const std::string& action) const;
  void roll_back(const ExportEntry& origin, const ExportEntry& snapshot, bool only_finishes,
                 const Done& done);

  const ExportParts& parts_;
  ChangeRunner& runner_;
  TimePoint next_finishing_;
  Offloader comparers_;
};

}  // namespace farblk
