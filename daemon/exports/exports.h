// All of the daemon between its protocols and its storages. It touches the system only through its
// loops, its state files and its Storages, so the simulation runs it as it is.
#pragma once

#include "daemon/exports/export_retries.h"
#include "daemon/exports/freezes.h"
#include "daemon/exports/moves.h"
#include "daemon/exports/preparation.h"
#include "daemon/exports/snapshot_commands.h"
#include "daemon/exports/store_upkeep.h"

namespace farblk {

struct ExportsOptions {
  VolumeOptions volumes;  // Without its callbacks.
  Duration slow_request{}, outage_limit{};
  std::function<void()> changed;  // Optional. After each change of the table.
};

// Control thread only.
class Exports {
 public:
  Exports(EventLoop& control, Storages& storages, std::shared_ptr<StateFiles> volume_files,
          std::shared_ptr<ExportStore> store, ExportsOptions options);

  // Opens what the settings and the store have. See ExportRetries for how long, and what it throws.
  void open(const std::vector<ExportDefinition>& of_settings,
            const std::optional<ExportSpec>& search_path, const RunUntil& run_until);
  void start();  // Once clients can reach the daemon.

  // For a reload. See Preparation. A later call takes the place of an unfinished one.
  void prepare(const std::vector<ExportDefinition>& wanted,
               const std::optional<ExportSpec>& search_path, Duration patience,
               Preparation::Prepared done);
  void cancel_preparing() { preparation_.reset(); }
  void install(ExportTable::Contents contents, const std::function<void()>& done);

  // Like that of the commands, but it also takes up the snapshots that the disk has.
  void add(const AddRequest& request, const Done& done);
  // To `size` or by it, or to what the disk has if there is none.
  struct Growth {
    std::optional<std::uint64_t> size;
    bool is_relative = false;
  };
  void resize(const ExportEntry& entry, Growth growth, const Done& done);

  // Flushes and closes each volume as soon as its own users have gone, so that one whose requests
  // hang does not keep the data of the others in the cache. `done` learns whether all is safe.
  void stop(std::function<void(bool)> done);

  const ExportTable& table() const { return table_; }
  const ExportStore& store() const { return *parts_.store; }
  VolumeSet& volumes() { return volumes_; }
  Standstills& standstills() { return standstills_; }
  Attachments& attachments() { return attachments_; }
  ExportCommands& commands() { return commands_; }
  SnapshotCommands& snapshots() { return snapshots_; }
  Moves& moves() { return moves_; }
  Freezes& freezes() { return freezes_; }

 private:
  VolumeOptions with_callbacks(VolumeOptions options);
  void on_changed(const std::function<void()>& done);
  void warn_of_mixed_sharing() const;
  void do_chores();

  std::function<void()> changed_;
  bool has_stopped_ = false;
  VolumeSet volumes_;
  Standstills standstills_;
  ExportTable table_;
  NameLocks locks_;
  ExportOpener opener_;
  ExportSearch search_;
  Attachments attachments_;
  const ExportParts parts_;
  ExportRetries retries_;
  ChangeRunner runner_;
  ExportCommands commands_;
  SnapshotCommands snapshots_;
  Moves moves_;
  StoreUpkeep upkeep_;
  Freezes freezes_;
  std::optional<Preparation> preparation_;
  Timer chores_;
};

}  // namespace farblk
