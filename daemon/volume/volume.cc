#include "daemon/volume/volume.h"

#include "block/filters/sector_disk.h"
#include "core/log.h"

namespace farblk {
namespace {

std::optional<StateRecord> load_record(StateFiles& files, const VolumeRecords::Names& names,
                                       std::string (*name_of)(const std::string& disk_id)) {
  auto record = files.load(name_of(names.id));
  if (record) return record;
  for (const std::string& former_id : names.former_ids) {
    record = files.load(name_of(former_id));
    if (!record) continue;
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

std::shared_ptr<SharedRecord> shared_record_of(const std::shared_ptr<Storage>& storage) {
  Arbiter* arbiter = storage->arbiter();
  if (arbiter == nullptr) return nullptr;
  return std::make_shared<SharedRecord>(std::shared_ptr<Arbiter>(storage, arbiter));
}

}  // namespace

VolumeRecords::Names::Names(const Storage& storage) : id(storage.id()) {
  // The records of a disk that we only read may be in use by another daemon.
  if (!storage.geometry().read_only) former_ids = storage.former_ids();
}

VolumeRecords VolumeRecords::load(StateFiles& files, const Names& names) {
  VolumeRecords records;
  records.claims = load_record(files, names, Claims::record_name);
  records.sync_error = load_record(files, names, SyncQueue::record_name);
  return records;
}

Volume::Volume(EventLoop& control, const std::shared_ptr<StateFiles>& files,
               std::shared_ptr<Storage> storage, const VolumeRecords& records, Duration grace,
               std::uint32_t sector_size, std::function<void()> on_cut_off)
    : storage_(std::move(storage)),
      sector_size_(sector_size),
      syncs_(control, files, storage_->id()),
      shared_record_(shared_record_of(storage_)),
      claims_(control, shared_record_ ? shared_record_ : files, storage_->id(),
              storage_->cache_id(), grace, records.claims) {
  syncs_.load_error(records.sync_error);
  if (shared_record_) {
    gateway_ =
        std::make_unique<Gateway>(claims_, *shared_record_, storage_->id(), std::move(on_cut_off));
  } else if (!storage_->geometry().read_only) {
    claims_.take_over(records.claims, control.now());
  }
}

void Volume::take_over_state(const VolumeRecords& records) {
  syncs_.load_error(records.sync_error);
  if (!gateway_) claims_.take_over(records.claims, claims_.loop().now());
}

void Volume::acquire_claim(ClaimRequest request, Claims::Answer answer) {
  gateway_ ? gateway_->acquire(std::move(request), std::move(answer))
           : claims_.acquire(std::move(request), std::move(answer));
}

Geometry Volume::geometry() const {
  return sector_size_ == 0 ? storage_->geometry()
                           : with_sectors(storage_->geometry(), sector_size_);
}

std::unique_ptr<Disk> Volume::open(EventLoop& loop) {
  std::unique_ptr<Disk> view = storage_->open(loop);
  if (sector_size_ != 0) {
    view = std::make_unique<SectorDisk>(loop, std::move(view), sector_size_, range_lock_);
  }
  return syncs_.make_durable(loop, std::make_unique<RoomWatch>(loop, std::move(view), fullness_));
}

}  // namespace farblk
