// An operator's changes to the exports of a running daemon: what each refuses, and which steps it
// takes. Each is stored before it is answered.
#pragma once

#include <list>

#include "daemon/exports/export_change.h"

namespace farblk {

struct AddRequest {
  ExportSpec spec;
  std::optional<std::uint64_t> size;  // With this or an origin, the image is created.
  std::string origin;
  bool preallocate = false;
  bool is_stored = true;  // Otherwise it lasts until the daemon stops.
};

// Control thread only. Each command throws, or calls its `done` later.
class ExportCommands {
 public:
  enum class Removal : std::uint8_t {
    if_unused,
    forced,
    // Also a snapshot, whose data stays, or an export from the settings, which is back after a
    // reload.
    of_any_kind,
  };

  explicit ExportCommands(const ExportParts& parts) : parts_(parts) {}

  void add(const AddRequest& request, const Done& done);
  void set(const std::string& name, std::span<const std::string> options, const Done& done);
  void remove(const std::string& name, Removal removal, const Done& done);
  void create_snapshot(const std::string& export_name, const std::string& name, const Done& done);
  void delete_snapshot(const std::string& export_name, const std::string& name, bool force,
                       const Done& done);
  // Ties a stored export to the disk that its target is now, and a snapshot to that of its export.
  void accept_disk(const std::string& name, const Done& done);
  // For the daemon itself: stores a definition as it is, and opens it if it is new.
  void record(const ExportDefinition& definition, std::string success, const Done& done);
  // Drops the commands that are at work. The next start settles what they leave.
  void stop();

 private:
  struct Running {
    std::unique_ptr<ExportChange> change;
    Done done;
  };

  std::unique_ptr<ExportChange> begin(ExportDefinition definition, const std::string& action,
                                      NameLocks::Scope scope = {});
  void run(std::unique_ptr<ExportChange> change, std::string success, const Done& done);
  void require_free(const std::string& name, const std::string& action) const;
  std::string list_snapshots(const std::string& name) const;
  const ExportEntry& available(const std::string& name, const std::string& action) const;
  std::shared_ptr<NewDisk> prepare_disk(DiskRecipe recipe, const std::string& action) const;

  const ExportParts& parts_;
  bool has_stopped_ = false;
  std::list<Running> running_;
};

// Why it is not safe as the name of a file, in a URI's path and on a command line. Empty if it is.
std::string flaw_of_new_name(const std::string& name);
bool can_have_snapshot(const std::string& export_name, const std::string& name);

}  // namespace farblk
