// The exports and snapshots that commands have made: one state file each, in STATE-DIR/exports.
// docs/reliability.md has the format. Every call may block, and throws on failure.
#pragma once

#include "core/process/lock_file.h"
#include "core/process/state_file.h"
#include "daemon/exports/export_entry.h"

namespace farblk {

// Any thread, but one at a time for each name.
class ExportStore {
 public:
  static constexpr std::size_t kLongestName = 240;  // Its file's name must fit too.

  explicit ExportStore(const std::string& state_folder)
      : folder_(state_folder + "/exports"), files_(folder_) {}

  // For a start: takes the store for this daemon, and settles what a crash has left open. If
  // another daemon has it, this one gets no exports and can make no change.
  std::vector<ExportEntry> take();
  // Changes nothing. An entry whose record cannot be read has no target, and says why.
  std::vector<ExportEntry> read() { return load(false); }
  // These two do not block. The problem is why take() did not get the store, or empty.
  std::string problem() const { return obstacle_ ? obstacle_->what() : ""; }
  void require_taken() const;

  std::string place_of(const std::string& name) const;
  void save(const ExportDefinition& definition);
  // For an export whose file is about to get or lose its name. After a crash, it exists if the
  // file does.
  void save_tentatively(const ExportDefinition& definition);
  void remove(const std::string& name);

  static StateRecord to_record(const ExportDefinition& definition);
  static ExportDefinition from_record(const std::string& name, const StateRecord& record);

 private:
  std::vector<ExportEntry> load(bool may_settle);
  bool settle(const ExportDefinition& tentative, bool may_write);

  std::string folder_;
  StateDirectory files_;
  std::optional<LockFile> lock_;
  std::optional<Error> obstacle_;  // Why there is no lock.
};

// All the exports of a start. Throws if a name is in both lists.
std::vector<ExportDefinition> join_definitions(std::vector<ExportDefinition> of_settings,
                                               const std::vector<ExportEntry>& stored);

}  // namespace farblk
