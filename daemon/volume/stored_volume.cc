#include "daemon/volume/stored_volume.h"

#include "core/log.h"
#include "core/net/uri.h"
#include "core/text.h"
#include "daemon/volume/sync_queue.h"

namespace farblk {
namespace {

std::string link_name(const std::string& storage_id) {
  return to_file_name(storage_id) + ".volume";
}

std::optional<StateRecord> load_or_rename(StateFiles& files,
                                          const StoredVolume::StorageFacts& names,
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

Placement placement_in(const std::optional<StateRecord>& record) {
  return record ? Placement::from(*record) : Placement();
}

bool is_newer(const StateRecord& forwarded, const std::optional<StateRecord>& present,
              const std::string& volume_id, const std::string& storage_id) {
  const Placement placement = Placement::from(forwarded);
  return volume_id_in(forwarded) == volume_id && placement.storage_id == storage_id &&
         placement.moves > placement_in(present).moves;
}

bool is_on_storage(const Placement& placement, const StoredVolume::StorageFacts& facts,
                   bool is_linked) {
  if (placement.storage_id == facts.own_id) return true;
  if (is_linked) return false;
  // With id=, the operator vouches for a storage, whose own id a reboot may have changed.
  return !placement.is_known() ||
         (facts.id != facts.own_id && facts.place != placement.former_place);
}

std::optional<StoredVolume> original_of_path(StateFiles& files,
                                             const StoredVolume::StorageFacts& facts) {
  const auto link = StorageLink::load(files, StorageLink::id_of_path(facts.place));
  if (!link || (facts.id != facts.own_id && facts.id != link->volume_id)) return std::nullopt;
  auto record = files.load(VolumeRecord::name_of(link->volume_id));
  const Placement placement = placement_in(record);
  if (placement.moves < link->move || placement.place == facts.place) return std::nullopt;
  return StoredVolume{.id = link->volume_id, .record = std::move(record), .is_elsewhere = true};
}

std::string whereabouts(const StoredVolume& stored) {
  const Placement placement = placement_in(stored.record);
  return fmt::format("it is only a copy of the disk {}, which is on {}", printable(stored.id),
                     placement.is_known() ? printable(placement.place) : "its first storage");
}

}  // namespace

StoredVolume::StorageFacts::StorageFacts(const Storage& storage, std::string its_place)
    : id(storage.id()),
      own_id(storage.own_id()),
      place(std::move(its_place)),
      has_lasting_id(storage.has_lasting_id()) {
  // The records of a disk that we only read may be in use by another daemon.
  if (!storage.geometry().read_only) former_ids = storage.former_ids();
}

std::optional<StateRecord> StoredVolume::load_shared(ManagedStorage& storage,
                                                     const Forwarding& forwarded) {
  Arbiter& arbiter = *storage.arbiter();
  std::optional<StateRecord> present = arbiter.look().record;
  if (!present || !forwarded.record ||
      !is_newer(*forwarded.record, present, volume_id_in(*present), storage.own_id()))
    return present;
  if (forwarded.is_dry_run) return forwarded.record;
  begin_sole_term(arbiter);
  const bool is_saved = arbiter.save(*forwarded.record);
  arbiter.end_term();
  if (!is_saved) throw Error(EAGAIN, "cannot finish its move", "another gateway is at work on it");
  return forwarded.record;
}

StoredVolume StoredVolume::load(StateFiles& files, const StorageFacts& facts,
                                const Forwarding& forwarded) {
  const Placement shared = placement_in(facts.shared_record);
  const auto link = facts.has_gateways ? std::nullopt : StorageLink::load(files, facts.own_id);
  if (!link && !facts.has_lasting_id) {
    if (auto original = original_of_path(files, facts)) return std::move(*original);
  }
  const bool is_linked = link && (facts.id == facts.own_id || facts.id == link->volume_id);
  StorageFacts of_volume = facts;
  if (is_linked) of_volume.id = link->volume_id;
  if (facts.shared_record && shared.is_known()) of_volume.id = volume_id_in(*facts.shared_record);
  if (of_volume.id != facts.id) of_volume.former_ids.clear();

  StoredVolume stored{.id = of_volume.id, .shared_record = facts.shared_record};
  stored.record = shared.is_known() ? facts.shared_record
                                    : load_or_rename(files, of_volume, VolumeRecord::name_of);
  stored.sync_error = load_or_rename(files, of_volume, SyncQueue::record_name);
  if (is_linked && forwarded.record &&
      is_newer(*forwarded.record, stored.record, stored.id, facts.own_id)) {
    stored.record = forwarded.record;
    if (!forwarded.is_dry_run) files.save(VolumeRecord::name_of(stored.id), *forwarded.record);
  }
  stored.is_elsewhere = !is_on_storage(placement_in(stored.record), facts, is_linked);
  return stored;
}

Moved::Moved(const StoredVolume& stored, const std::string& target)
    : Error(ESTALE, "cannot open " + printable(target), whereabouts(stored),
            is_address(target)
                ? "export that; or copy this one with 'rbd cp', and export the copy"
                : "export that; to export this old copy as a separate disk, add id=TEXT") {
  if (stored.record && placement_in(stored.record).is_known())
    record = std::make_shared<StateRecord>(*stored.record);
}

std::optional<StorageLink> StorageLink::load(StateFiles& files, const std::string& storage_id) {
  const auto record = files.load(link_name(storage_id));
  if (!record) return std::nullopt;
  return StorageLink{record->text("volume"), record->number("move")};
}

void StorageLink::remove(StateFiles& files, const std::string& storage_id) {
  files.remove(link_name(storage_id));
}

void StorageLink::save(StateFiles& files, const std::string& storage_id) const {
  StateRecord record;
  record.set("volume", volume_id);
  record.set("move", move);
  files.save(link_name(storage_id), record);
}

void begin_sole_term(Arbiter& arbiter) {
  arbiter.end_term();
  if (!arbiter.begin_term(arbiter.look().version))
    throw Error(EBUSY, "cannot write to it", "another gateway is at work on it");
  arbiter.fence_others();
}

}  // namespace farblk
