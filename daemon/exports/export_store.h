// The exports and snapshots that commands have made: one state file each, in STATE-DIR/exports.
// docs/internals/formats.md has the format. Every call may block, and throws on failure.
#pragma once

#include <mutex>
#include "core/process/state_file.h"
#include "daemon/exports/export_entry.h"
#include "storage/storages.h"

namespace farblk {

// Any thread, but one at a time for each name.
class ExportStore {
 public:
  static constexpr std::string_view kRecordSuffix = ".export";
  static constexpr std::size_t kLongestName = 240;  // Its file's name must fit too.

  // With an `obstacle`, it changes nothing, and may be without files.
  ExportStore(std::shared_ptr<StateFiles> files, Storages& storages,
              std::optional<Error> obstacle = {})
      : files_(std::move(files)), storages_(storages), obstacle_(std::move(obstacle)) {}

  // Settles what a crash has left open. An entry whose record cannot be read has no target, and
  // says why.
  std::vector<ExportEntry> load();

  // These three do not block. The problem is that of the obstacle, or empty.
  std::string problem() const { return obstacle_ ? obstacle_->what() : ""; }
  void require_taken() const;

  std::string place_of(const std::string& name) const;
  void save(const ExportDefinition& definition);
  // For an export whose file is about to get or lose its name. After a crash, it exists if the
  // file does.
  void save_tentatively(const ExportDefinition& definition);
  void remove(const std::string& name);
  // With its snapshots, all or none. `renamed` has the new name. After a NotDurable, the next call
  // or the next start does the rest.
  void rename(const std::string& old_name, const ExportDefinition& renamed);

  static StateRecord to_record(const ExportDefinition& definition);
  static ExportDefinition from_record(const std::string& name, const StateRecord& record);

 private:
  bool settle(const ExportDefinition& tentative);
  void finish_renaming();
  void finish_renaming(const std::string& name, StateRecord record);

  std::shared_ptr<StateFiles> files_;
  Storages& storages_;
  std::optional<Error> obstacle_;
  std::mutex mutex_;
  std::string being_renamed_;  // Its new name. No other record changes until that is finished.
};

// All the exports of a start. Throws if a name is in both lists.
std::vector<ExportDefinition> join_definitions(std::vector<ExportDefinition> of_settings,
                                               const std::vector<ExportEntry>& stored);

}  // namespace farblk
