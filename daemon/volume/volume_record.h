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

// Where a volume is, once it has moved. Until then it is on the storage whose id it has.
struct Placement {
  static Placement from(const StateRecord& record);  // Throws if it is damaged.
  void store_in(StateRecord& record) const;
  bool is_known() const { return !storage_id.empty(); }

  std::string storage_id;  // See Storage::own_id().
  std::string place, former_place;
  std::uint64_t moves = 0;  // Of two records, the one with more is right.
  std::vector<std::string>
      names;  // The exports that may follow it from a storage that it has left.
};

std::string volume_id_in(const StateRecord& record);

struct VolumeNotes {
  static VolumeNotes from(const StateRecord& record);  // Throws if it is damaged.
  void store_in(StateRecord& record) const;

  Placement placement;
  std::uint32_t sector_size = 0;  // 0 until it has been decided.
  std::uint64_t settled_size = 0;
  std::uint64_t rewrites = 0;              // How often another program was found to have written.
  std::optional<Fingerprint> fingerprint;  // From a clean close until the next writer.
};

// 0 if the key is missing. Throws if no disk has such sectors.
std::uint32_t stored_sector_size(const StateRecord& record);

// Keeps a volume's record up to date: its id, its notes and its claims, which change together.
class VolumeRecord {
 public:
  // Without `keeps_notes`, it has only the claims, unless the volume has moved.
  VolumeRecord(EventLoop& loop, std::shared_ptr<StateFiles> files, std::string id, bool keeps_notes)
      : id_(std::move(id)),
        keeps_notes_(keeps_notes),
        writer_(std::make_unique<RecordWriter>(loop, std::move(files), name_of(id_))) {}

  static std::string name_of(const std::string& id) { return to_file_name(id) + ".claims"; }

  const std::string& id() const { return id_; }
  StateRecord with_claims(StateRecord claims) const;
  RecordWriter& writer() { return *writer_; }
  // Only while the writer is idle, and not from one of its callbacks.
  void move_to(EventLoop& loop, std::shared_ptr<StateFiles> files) {
    writer_ = std::make_unique<RecordWriter>(loop, std::move(files), name_of(id_));
  }

  VolumeNotes notes;

 private:
  std::string id_;
  bool keeps_notes_;
  std::unique_ptr<RecordWriter> writer_;
};

}  // namespace farblk
