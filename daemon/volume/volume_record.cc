#include "daemon/volume/volume_record.h"

#include <bit>

#include "block/sectors.h"
#include "core/log.h"
#include "core/text.h"
#include "daemon/volume/sync_queue.h"

namespace farblk {
namespace {

std::uint64_t number_or_zero(const StateRecord& record, const std::string& key) {
  return record.has(key) ? record.number(key) : 0;
}

std::string link_name(const std::string& storage_id) {
  return to_file_name(storage_id) + ".volume";
}

std::optional<StateRecord> load_or_rename(StateFiles& files,
                                          const StoredVolume::StorageNames& names,
                                          std::string (*name_of)(const std::string& id)) {
  auto record = files.load(name_of(names.id));
  if (record) return record;
  for (const std::string& former_id : names.former_ids) {
    record = files.load(name_of(former_id));
    if (!record || record->has("storage")) continue;  // That volume has left this storage.
    if (record->text("disk") != former_id) record->reject("it belongs to another disk");
    record->set("disk", names.id);
    files.save(name_of(names.id), *record);
    // The old record goes, since a former id may also fit a copy of this disk.
    files.remove(name_of(former_id));
    log::debug("disk {}: took over the state file {}", names.id, name_of(former_id));
    return files.load(name_of(names.id));
  }
  return std::nullopt;
}

}  // namespace

StoredVolume::StorageNames::StorageNames(const Storage& storage) : id(storage.id()) {
  // The records of a disk that we only read may be in use by another daemon.
  if (!storage.geometry().read_only) former_ids = storage.former_ids();
}

StoredVolume StoredVolume::load(StateFiles& files, const StorageNames& names) {
  StorageNames of_volume = names;
  if (const auto link = files.load(link_name(names.id))) {
    of_volume.id = link->text("volume");
    of_volume.former_ids.clear();
  }
  StoredVolume stored{.id = of_volume.id};
  stored.record = load_or_rename(files, of_volume, VolumeRecord::name_of);
  stored.sync_error = load_or_rename(files, of_volume, SyncQueue::record_name);
  const VolumeNotes notes = stored.record ? VolumeNotes::from(*stored.record) : VolumeNotes();
  if ((notes.storage_id.empty() ? stored.id : notes.storage_id) == names.id) return stored;
  throw Error(ESTALE, "it is only a copy of the disk " + printable(stored.id),
              "that is on " +
                  (notes.storage_id.empty() ? "its first storage" : printable(notes.storage_place)),
              "export that; or make a disk of its own of this one, with id=");
}

void StoredVolume::link(StateFiles& files, const std::string& storage_id,
                        const std::string& volume_id) {
  StateRecord record;
  record.set("volume", volume_id);
  files.save(link_name(storage_id), record);
}

StateRecord VolumeRecord::with_claims(StateRecord claims) const {
  claims.set("disk", id_);
  if (keeps_notes_) notes.store_in(claims);
  return claims;
}

std::uint32_t stored_sector_size(const StateRecord& record) {
  constexpr std::uint64_t kLargest = 64 << 10;
  const std::uint64_t size = number_or_zero(record, "sector-size");
  if (size != 0 && (size < kSectorUnit || size > kLargest || !std::has_single_bit(size)))
    record.reject("no disk has that sector size");
  return size;
}

VolumeNotes VolumeNotes::from(const StateRecord& record) {
  VolumeNotes notes{.sector_size = stored_sector_size(record),
                    .settled_size = number_or_zero(record, "settled-size"),
                    .rewrites = number_or_zero(record, "rewrites")};
  if (record.has("storage")) {
    notes.storage_id = record.text("storage");
    notes.storage_place = record.text("storage-place");
  }
  if (record.has("left.size")) {
    notes.fingerprint = {record.number("left.size"), record.number("left.samples"),
                         record.text("left.scope"), record.text("left.stamp")};
  }
  return notes;
}

void VolumeNotes::store_in(StateRecord& record) const {
  if (!storage_id.empty()) {
    record.set("storage", storage_id);
    record.set("storage-place", storage_place);
  }
  if (sector_size != 0) record.set("sector-size", sector_size);
  if (settled_size != 0) record.set("settled-size", settled_size);
  if (rewrites != 0) record.set("rewrites", rewrites);
  if (!fingerprint) return;
  record.set("left.size", fingerprint->size);
  record.set("left.samples", fingerprint->samples);
  record.set("left.scope", fingerprint->stamp_scope);
  record.set("left.stamp", fingerprint->stamp);
}

}  // namespace farblk
