// Keeps the store true to the disks, by commands of its own.
#pragma once

#include "daemon/exports/snapshot_survey.h"

namespace farblk {

// Control thread only.
class StoreUpkeep {
 public:
  StoreUpkeep(const ExportParts& parts, ExportCommands& commands)
      : parts_(parts), commands_(commands) {}

  // Brings the records up to date whose disks have been opened since, one after the other.
  void note_disks();
  // Surveys the snapshots of each export once, and again and again if other servers offer it too.
  void survey_due();
  void survey_now(const std::string& name, const std::function<void()>& done);
  void stop();

 private:
  bool may_work() const { return !has_stopped_ && parts_.store->problem().empty(); }
  std::optional<ExportDefinition> with_disks_noted(const ExportEntry& entry) const;
  void survey_next();

  const ExportParts& parts_;
  ExportCommands& commands_;
  bool has_stopped_ = false, is_noting_disks_ = false;
  std::map<std::string, std::weak_ptr<const Export>> surveyed_;
  std::deque<std::string> due_;
  std::multimap<std::string, std::unique_ptr<SnapshotSurvey>> surveys_;
};

}  // namespace farblk
