// Finds the volume that a storage belongs to, and whether that is on it.
//
// A volume's record is in the state directory, or in Ceph while it is on an RBD image. Of all the
// storages that lead to a volume, only the one that their record names is served.
#pragma once

#include "daemon/volume/volume_record.h"
#include "storage/arbiter.h"
#include "storage/managed_storage.h"

namespace farblk {

// Every call may block, and throws.
struct StoredVolume {
  // A copy of what load() needs, since it may outlive the storage.
  struct StorageFacts {
    StorageFacts(const Storage& storage, std::string its_place);

    std::string id, own_id, place;
    std::vector<std::string> former_ids;  // Records under these are renamed.
    bool has_lasting_id = true, has_gateways = false;
    std::optional<StateRecord> shared_record;  // Then the caller has to get it from load_shared().
  };

  // `forwarded` is the record of a storage that the volume has left for this one. It is taken over
  // if a crash has cut the move short between the two records, and stored unless this is a dry run.
  struct Forwarding {
    std::optional<StateRecord> record;
    bool is_dry_run = false;
  };
  static std::optional<StateRecord> load_shared(ManagedStorage& storage,
                                                const Forwarding& forwarded);
  static StoredVolume load(StateFiles& files, const StorageFacts& facts,
                           const Forwarding& forwarded);

  std::string id;
  std::optional<StateRecord> record, sync_error;
  std::optional<StateRecord> shared_record;
  bool is_elsewhere = false;
};

// The storage is only a copy of a volume, whose record this is.
struct Moved : Error {
  Moved(const StoredVolume& stored, const std::string& target);

  std::shared_ptr<const StateRecord> record;  // Null if the volume has never moved.
};

// Leads from a storage to a volume that it was, is or is to be a copy of.
struct StorageLink {
  // In place of an id that a reboot changes. Such a link counts from its `move` on.
  static std::string id_of_path(const std::string& path) { return "path:" + path; }
  static std::optional<StorageLink> load(StateFiles& files, const std::string& storage_id);
  static void remove(StateFiles& files, const std::string& storage_id);
  void save(StateFiles& files, const std::string& storage_id) const;

  std::string volume_id;
  std::uint64_t move = 0;  // The number of the move that has written, or is writing, to it.
};

// For a disk whose record makes every Gateway stand back.
void begin_sole_term(Arbiter& arbiter);

}  // namespace farblk
