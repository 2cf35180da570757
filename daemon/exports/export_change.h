// One change to the exports, and the steps of which all changes are made.
#pragma once

#include "daemon/exports/attachments.h"
#include "daemon/exports/export_store.h"
#include "daemon/exports/procedure.h"

namespace farblk {

// What a change works on.
struct ExportParts {
  EventLoop& control;
  Storages& storages;
  VolumeSet& volumes;
  Standstills& standstills;
  ExportTable& table;
  NameLocks& locks;
  ExportOpener& opener;
  Attachments& attachments;
  std::shared_ptr<ExportStore> store;
  // After each change of the table. Its argument is called when all clients are subject to that.
  std::function<void(const std::function<void()>&)> changed;
};

// The calls only plan steps, which run() then takes in that order. Once the store has the change,
// so has the table, whatever fails afterwards. A change that fails before leaves nothing behind.
class ExportChange {
 public:
  // Locks the name, or throws. `action` begins the message of a failure.
  ExportChange(const ExportParts& parts, ExportDefinition definition, std::string action,
               NameLocks::Scope scope = {});

  const ExportDefinition& definition() const { return *definition_; }
  Procedure& steps() { return steps_; }

  // Fails unless the export is unused, and then keeps it so until the change has ended. With a
  // scope that has the volume alone, that goes for all its names.
  enum class Users : std::uint8_t { of_export, of_snapshots_too };
  void require_no_users(std::string fix, Users whose = Users::of_export);
  void make_disk(const std::shared_ptr<NewDisk>& disk, const std::shared_ptr<Volume>& origin);
  void open_disk();
  void tie_to_disk();  // The record then names the disk that has been opened.
  void publish();
  void rename(const std::string& new_name);
  void withdraw() { withdraw(definition_, false); }
  // Deletes a disk and withdraws it: that of the change, or one of its snapshots. With
  // `is_best_effort`, a failure to delete it is only a warning.
  void erase(const ExportDefinition& snapshot, bool is_best_effort);
  void prepare_erasure(const std::shared_ptr<Volume>& volume);  // Refuses a disk that must stay.
  void require_no_other_use(const Volume& volume);              // Than through this daemon.
  void erase_own_disk(bool is_best_effort) { erase(definition_, is_best_effort); }

  void run(Done done);  // `done` is called from the loop, and may destroy this.

 private:
  void copy_in_standstill(const std::shared_ptr<NewDisk>& disk,
                          const std::shared_ptr<Volume>& origin);
  void note_moment(Duration pause);
  void erase(const std::shared_ptr<ExportDefinition>& disk, bool is_best_effort);
  void withdraw(const std::shared_ptr<ExportDefinition>& definition, bool is_deleted);
  void commit(Procedure::Work work, bool is_final = false);
  void announce();

  const ExportParts& parts_;
  NameLocks::Lock lock_, new_name_;
  // These two are shared with the steps on the helper thread.
  std::shared_ptr<ExportDefinition> definition_;
  std::shared_ptr<std::optional<Error>> late_failure_ = std::make_shared<std::optional<Error>>();
  std::shared_ptr<const Export> exported_;
  Standstills::Handle standstill_;
  TimePoint still_since_;
  Lifeline::Watch closing_volume_;
  Procedure steps_;
  Lifeline lifeline_;
};

DiskPast past_of(Volume& volume);

}  // namespace farblk
