// What is stored about a volume. docs/internals/formats.md has the format.
#pragma once

#include "core/process/record_writer.h"
#include "storage/storage.h"

namespace farblk {

// The state in which we have left a disk, by which the writes of other programs show.
struct Fingerprint {
  std::uint64_t size = 0;
  std::uint64_t samples = 0;  // A checksum of a few blocks.
  std::string stamp_scope, stamp;
};

struct VolumeNotes {
  static VolumeNotes from(const StateRecord& record);  // Throws if it is damaged.
  void store_in(StateRecord& record) const;

  // A volume takes its id from its first storage. These are set once that has been replaced.
  std::string storage_id, storage_place;
  std::uint32_t sector_size = 0;  // 0 until it has been decided.
  std::uint64_t settled_size = 0;
  std::uint64_t rewrites = 0;              // How often another program was found to have written.
  std::optional<Fingerprint> fingerprint;  // From a clean close until the next writer.
};

// 0 if the key is missing. Throws if no disk has such sectors.
std::uint32_t stored_sector_size(const StateRecord& record);

// The volume that a storage belongs to, as the state directory knows it.
struct StoredVolume {
  // A copy of what load() needs, since it may outlive the storage.
  struct StorageNames {
    explicit StorageNames(const Storage& storage);
    std::string id;
    std::vector<std::string> former_ids;  // Records under these are renamed.
  };
  // Both may block, and throw. So does load() for a storage that its volume is not on.
  static StoredVolume load(StateFiles& files, const StorageNames& names);
  // Leads from a storage to a volume that began on another. It counts once the record agrees.
  static void link(StateFiles& files, const std::string& storage_id, const std::string& volume_id);

  std::string id;
  std::optional<StateRecord> record, sync_error;
};

// Keeps a volume's record up to date: its id, its notes and its claims, which change together.
class VolumeRecord {
 public:
  // Without `keeps_notes`, it has only the claims.
  VolumeRecord(EventLoop& loop, std::shared_ptr<StateFiles> files, std::string id, bool keeps_notes)
      : id_(std::move(id)),
        keeps_notes_(keeps_notes),
        writer_(loop, std::move(files), name_of(id_)) {}

  static std::string name_of(const std::string& id) { return to_file_name(id) + ".claims"; }

  const std::string& id() const { return id_; }
  StateRecord with_claims(StateRecord claims) const;
  RecordWriter& writer() { return writer_; }

  VolumeNotes notes;

 private:
  std::string id_;
  bool keeps_notes_;
  RecordWriter writer_;
};

}  // namespace farblk
