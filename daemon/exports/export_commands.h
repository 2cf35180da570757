// An operator's changes to the exports of a running daemon: what each refuses, and which steps it
// takes. Each is stored before it is answered.
#pragma once

#include "daemon/exports/change_runner.h"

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

  ExportCommands(const ExportParts& parts, ChangeRunner& runner) : parts_(parts), runner_(runner) {}

  void add(const AddRequest& request, const Done& done);
  void set(const std::string& name, std::span<const std::string> options, const Done& done);
  void remove(const std::string& name, Removal removal, const Done& done);
  void erase(const std::string& name, bool force,
             const Done& done);  // Its image and snapshots too.
  void rename(const std::string& name, const std::string& new_name, const Done& done);
  // Ties a stored export to the disk that its target is now, and a snapshot to that of its export.
  void accept_disk(const std::string& name, const Done& done);
  // For the daemon itself: stores a definition as it is, and opens it if it is new.
  void record(const ExportDefinition& definition, std::string success, const Done& done);

 private:
  std::string list_snapshots(const std::string& name) const;

  const ExportParts& parts_;
  ChangeRunner& runner_;
};

}  // namespace farblk
