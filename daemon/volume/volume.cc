#include "daemon/volume/volume.h"

#include "block/sector_disk.h"
#include "core/log.h"

namespace farblk {

Volume::Volume(EventLoop& control, StateStore& store, std::shared_ptr<Storage> storage,
               Duration grace, std::uint32_t sector_size)
    : store_(store),
      storage_(std::move(storage)),
      sector_size_(sector_size),
      syncs_(store, storage_->id()),
      claims_(control, store, storage_->id(), storage_->cache_id(), grace) {
  if (!storage_->geometry().read_only) take_over_state();
}

void Volume::take_over_state() {
  for (const std::string& id : storage_->former_ids()) rename_records(id);
  syncs_.load_error();
  claims_.take_over();
}

// The old record goes, since a former id may also fit a copy of this disk.
void Volume::rename_records(const std::string& former_id) {
  for (const auto name_of : {Claims::record_name, SyncQueue::record_name}) {
    if (store_.load(name_of(storage_->id()))) continue;
    auto record = store_.load(name_of(former_id));
    if (!record) continue;
    if (record->text("disk") != former_id) record->reject("it belongs to another disk");
    record->set("disk", storage_->id());
    store_.save(name_of(storage_->id()), *record);
    store_.remove(name_of(former_id));
    log::debug("disk {}: took over the state file {}", storage_->id(), name_of(former_id));
  }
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
  return syncs_.make_durable(loop, std::move(view));
}

}  // namespace farblk
