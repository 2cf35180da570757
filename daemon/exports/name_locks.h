// Keeps commands, reloads and clients from getting in each other's way.
#pragma once

#include <list>

#include "daemon/volume/volume.h"

namespace farblk {

// Control thread only. It must outlive its locks.
class NameLocks {
 public:
  // What one command has to itself, from its first check to its end.
  struct Scope {
    std::string name;
    bool covers_snapshots = false;  // Of that name, also those that do not exist yet.
    bool keeps_users_out = false;   // New attachments wait, also to a volume that it has alone.
    bool keeps_users_of_snapshots_out = false;
    std::string new_file;  // The search path does not lead to it.
    const Volume* volume = nullptr;
    bool has_volume_alone = false;
  };
  using Lock = std::shared_ptr<Scope>;

  explicit NameLocks(std::function<void()> on_release) : on_release_(std::move(on_release)) {}

  // Both throw if that clashes with another command.
  Lock lock(Scope scope);
  void add_volume(const Lock& lock, const Volume& volume);

  bool is_locked(const std::string& name) const;
  bool is_any_snapshot_locked(const std::string& name) const;
  bool keeps_users_out(const std::string& name, const Volume* volume) const;
  std::vector<std::string> new_files() const;

 private:
  void check(const Scope& wanted) const;

  std::function<void()> on_release_;
  std::list<Scope> scopes_;
};

}  // namespace farblk
