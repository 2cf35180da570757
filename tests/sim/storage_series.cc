#include "tests/sim/storage_series.h"

#include <algorithm>
#include "core/log.h"
#include "daemon/volume/stored_volume.h"

namespace farblk::sim {

StorageSeries::StorageSeries(World& world, Site& site, Hardware& hardware, Sabotage sabotage,
                             std::function<Medium&()> mounted,
                             std::function<std::string()> reported_id)
    : world_(world),
      site_(site),
      hardware_(hardware),
      sabotage_(sabotage),
      mounted_(std::move(mounted)),
      reported_id_(std::move(reported_id)) {
  site.volume_files->on_save = [this](const StateRecord& record) { check_switch(record); };
}

std::string StorageSeries::id_of(unsigned number) const {
  return number == 0 ? reported_id_() : fmt::format("{}.{}", reported_id_(), number);
}

std::shared_ptr<SimStorage> StorageSeries::open(unsigned number, const std::string& suffix) {
  return make_storage(world_, hardware_, mounted_(), id_of(number) + suffix, number,
                      number == 0 ? nullptr : &copies_.at(id_of(number)));
}

std::string StorageSeries::place(unsigned number, const std::string& suffix) {
  const std::string target = fmt::format("/storage{}{}", number, suffix);
  site_.put(target, [=, this] { return open(number, suffix); });
  return target;
}

std::string StorageSeries::place_new() {
  const unsigned number = mounted_().storages++;
  Hardware& hardware = copies_[id_of(number)].hardware;
  hardware.on_write = [](const Medium&, Stamp) {};
  hardware.smallest_write = hardware_.smallest_write;
  hardware.stalls = world_.one_in(3);
  hardware.fail_next_sync = world_.one_in(10);
  if (world_.one_in(10)) hardware.full_until = TimePoint::max();
  hardware.ignores_overwrites = sabotage_ == Sabotage::tracking_of_move;
  hardware.ignores_syncs = sabotage_ == Sabotage::flush_of_move;
  return place(number);
}

// From here on, the model takes the medium for the new storage.
void StorageSeries::check_switch(const StateRecord& record) {
  Medium& medium = mounted_();
  for (unsigned number = medium.present_storage + 1; number < medium.storages; ++number) {
    if (!record.has("storage") || record.text("storage") != id_of(number)) continue;
    medium.present_storage = number;
    ++moves_;
    const Contents& durable = copies_.at(id_of(number)).medium.stable;
    if (!hardware_.writes_in_flight.empty() ||
        !std::ranges::equal(durable, medium.cached, &Stamp::is_same_write))
      world_.report("corruption: the disk has moved to a copy that lacks a write");
  }
}

unsigned StorageSeries::valid() {
  std::vector<unsigned> valid;
  for (unsigned number = 0; number < mounted_().storages; ++number) {
    const auto stored = StoredVolume::load(*site_.volume_files, {*open(number), place(number)}, {});
    if (stored.id == id_of(0) && !stored.is_elsewhere) valid.push_back(number);
  }
  if (valid.size() != 1 || valid.front() != mounted_().present_storage)
    throw Abort{
        fmt::format("corruption: {} storages are valid, or the wrong one is", valid.size())};
  return valid.front();
}

}  // namespace farblk::sim
