// Finds, makes and deletes disks of every kind by their targets: paths and addresses.
#pragma once

#include "core/net/uri.h"
#include "storage/managed_storage.h"

namespace farblk {

struct DiskRecipe {
  std::string target;
  std::shared_ptr<const ManagedStorage> origin;  // Null for an empty disk.
  std::optional<std::uint64_t> size;
  bool preallocate = false;
  std::string snapshot_label;  // Not empty for a snapshot, which is then read-only.
};

// A disk that is being made, by these calls in their order. They may block, and throw.
class NewDisk {
 public:
  virtual ~NewDisk() = default;
  virtual void begin() = 0;          // Refuses a target that is taken.
  virtual void copy_origin() = 0;    // If it has one.
  virtual std::string finish() = 0;  // Makes it durable. Returns an id for exists() and remove().
  virtual void publish() = 0;        // From now on, its target leads to it.
  virtual void discard() = 0;        // At any stage.

  // Empty if the copy needs a standstill. Otherwise the storage holds the writes by itself, and
  // this is how long it has done so. It does not block.
  virtual std::optional<Duration> own_pause() const { return std::nullopt; }
};

// Any thread. All calls but prepare() may block, and all throw.
class Storages {
 public:
  virtual std::shared_ptr<Source> find(const std::string& target) = 0;
  virtual std::shared_ptr<NewDisk> prepare(DiskRecipe recipe) = 0;
  // Both are about the disk that NewDisk has made, and no other under the same target. In doubt, it
  // exists.
  virtual bool exists(const std::string& target, const std::string& made_id) = 0;
  // `disk_id` is what the disk had when it was last open, or empty.
  virtual void remove(const std::string& target, const std::string& made_id,
                      const std::string& disk_id) = 0;
  virtual void check_can_make(const std::string& /*target*/) {}  // A disk of its kind.
  virtual void check_lasts(const std::string& /*target*/) {}     // Beyond a restart of the daemon.

 protected:
  ~Storages() = default;
};

Storages& real_storages();
bool has_storage_for_address(const std::string& target);  // Throws if it is malformed.

inline constexpr std::string_view kFixWithoutReflinks =
    "have LVM or ZFS take the snapshot inside 'farblk freeze EXPORT -- COMMAND'";

}  // namespace farblk
