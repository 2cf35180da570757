#include "daemon/volume/volume_record.h"

#include <bit>

#include "block/sectors.h"

namespace farblk {
namespace {

std::uint64_t number_or_zero(const StateRecord& record, const std::string& key) {
  return record.has(key) ? record.number(key) : 0;
}

}  // namespace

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
  if (record.has("left.size")) {
    notes.fingerprint = {record.number("left.size"), record.number("left.samples"),
                         record.text("left.scope"), record.text("left.stamp")};
  }
  return notes;
}

void VolumeNotes::store_in(StateRecord& record) const {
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
