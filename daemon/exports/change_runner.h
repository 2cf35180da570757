// Runs the changes that the operator's commands have planned, and has the checks that they share.
#pragma once

#include <list>

#include "daemon/exports/export_change.h"

namespace farblk {

// Control thread only. Each call throws an Error that begins with `action`, if it has that.
class ChangeRunner {
 public:
  explicit ChangeRunner(const ExportParts& parts) : parts_(parts) {}

  std::unique_ptr<ExportChange> begin(ExportDefinition definition, const std::string& action,
                                      NameLocks::Scope scope = {});
  void run(std::unique_ptr<ExportChange> change, std::string success, const Done& done);
  void stop();  // Drops the changes that are at work. The next start settles what they leave.

  void require_free(const std::string& name, const std::string& action) const;
  const ExportEntry& available(const std::string& name, const std::string& action) const;
  // The same, but its data must also be fit to be copied.
  const ExportEntry& intact(const std::string& name, const std::string& action) const;
  void require_only_name(const ExportEntry& entry, const std::string& action) const;
  std::shared_ptr<NewDisk> prepare_disk(DiskRecipe recipe, const std::string& action) const;

 private:
  struct Running {
    std::unique_ptr<ExportChange> change;
    Done done;
  };

  const ExportParts& parts_;
  bool has_stopped_ = false;
  std::list<Running> running_;
};

inline constexpr const char* kForceFix = "unmap it first, or use --force";

void refuse_if_moving(const ExportEntry& entry, const std::string& action);

// Why it is not safe as the name of a file, in a URI's path and on a command line. Empty if it is.
std::string flaw_of_new_name(const std::string& name);
void check_new_name(const std::string& name, const std::string& action);
bool can_have_snapshot(const std::string& export_name, const std::string& name);

}  // namespace farblk
