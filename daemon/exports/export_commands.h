// An operator's changes to the exports of a running daemon. Each is stored before it is answered,
// and one that fails leaves nothing behind.
#pragma once

#include "daemon/exports/export_store.h"
#include "daemon/exports/export_table.h"
#include "daemon/exports/procedure.h"
#include "daemon/volume/standstill.h"

namespace farblk {

class NewImage;

struct AddRequest {
  ExportSpec spec;
  std::optional<std::uint64_t> size;  // With this or an origin, the image is created.
  std::string origin;
  bool preallocate = false;
};

// Control thread only. Each command throws, or calls its `done` later.
class ExportCommands {
 public:
  // `changed` is called after each change of the table.
  ExportCommands(EventLoop& control, ExportTable& table, VolumeSet& volumes,
                 Standstills& standstills, std::shared_ptr<ExportStore> store,
                 std::function<void()> changed);

  void add(AddRequest request, const Done& done);
  void add_until_stop(const ExportSpec& spec, const Done& done);
  void set(const std::string& name, std::span<const std::string> options, const Done& done);
  void remove(const std::string& name, bool force, const Done& done);
  // Like a forced remove(), but for any export. One from the settings is back after a reload.
  void withdraw(const std::string& name, const Done& done);
  void create_snapshot(const std::string& export_name, const std::string& name, const Done& done);
  void delete_snapshot(const std::string& export_name, const std::string& name, bool force,
                       const Done& done);

  // Ties a stored export to the disk that its target is now, and a snapshot to that of its export.
  void accept_disk(const std::string& name, const Done& done);
  // Brings the records up to date whose disks have been opened since, one after the other.
  void note_disks();

  // Drops the commands that are at work. The next start settles what they leave.
  void stop();

 private:
  // What the steps of one command share. Those on the helper thread get only the definition.
  struct Command {
    std::shared_ptr<void> reservation;
    std::shared_ptr<ExportDefinition> definition;
    std::shared_ptr<const Export> offer;
    std::shared_ptr<Volume> origin;
    Standstills::Handle standstill;
    TimePoint still_since;
    std::weak_ptr<const void> removed_volume;
    Done done;
    std::shared_ptr<Procedure> steps;
  };
  using CommandRef = std::unique_ptr<Command>;

  CommandRef begin(ExportDefinition definition, std::string action, bool makes_file = false);
  void run(CommandRef command, std::string success, const Done& done);
  const ExportEntry& existing(const std::string& name, const std::string& action) const;
  void require_free(const std::string& name, const std::string& action) const;
  std::vector<std::string> snapshots_of(const std::string& name) const;
  std::optional<ExportDefinition> with_disks_noted(const ExportEntry& entry) const;
  std::string other_name_of(const Export& offer) const;

  void plan_image(Command& command, std::optional<std::uint64_t> size, bool preallocate);
  void plan_clone(Command& command, const std::shared_ptr<NewImage>& image);
  void plan_own_snapshot(Command& command, const std::string& name);
  void plan_opening(Command& command);
  void plan_tying(Command& command);
  void plan_publishing(Command& command);
  void plan_check_for_users(Command& command, std::string fix);
  void plan_removal(Command& command, Procedure::Work delete_file);
  void plan_wait_for_closing(Command& command);

  EventLoop& control_;
  ExportTable& table_;
  VolumeSet& volumes_;
  Standstills& standstills_;
  std::shared_ptr<ExportStore> store_;
  std::function<void()> changed_;
  bool has_stopped_ = false, is_noting_disks_ = false;
  std::list<CommandRef> commands_;
};

}  // namespace farblk
