#include "daemon/volume/volume_record.h"

#include <fmt/format.h>
#include <bit>

#include "block/sectors.h"
#include "core/text.h"

namespace farblk {
namespace {

std::uint64_t number_or_zero(const StateRecord& record, const std::string& key) {
  return record.has(key) ? record.number(key) : 0;
}

}  // namespace

Placement Placement::from(const StateRecord& record) {
  if (!record.has("storage")) return {};
  Placement placement{record.text("storage"), record.text("storage-place"),
                      record.text("storage-former-place"), record.number("moves")};
  for (std::uint64_t i = 0; record.has(fmt::format("storage-name.{}", i)); ++i)
    placement.names.push_back(record.text(fmt::format("storage-name.{}", i)));
  return placement;
}

void Placement::store_in(StateRecord& record) const {
  if (!is_known()) return;
  // An earlier release would overlook the rest, and serve a storage that the volume has left. So it
  // has to take this for the record of another disk.
  record.set("volume", volume_id_in(record));
  record.set("disk", "moved");
  record.set("storage", storage_id);
  record.set("storage-place", place);
  record.set("storage-former-place", former_place);
  record.set("moves", moves);
  for (std::size_t i = 0; i < names.size(); ++i)
    record.set(fmt::format("storage-name.{}", i), names[i]);
}

std::string volume_id_in(const StateRecord& record) {
  return record.text(record.has("volume") ? "volume" : "disk");
}

StateRecord VolumeRecord::with_claims(StateRecord claims) const {
  claims.set("disk", id_);
  if (keeps_notes_ || notes.placement.is_known()) notes.store_in(claims);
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
  VolumeNotes notes{.placement = Placement::from(record),
                    .sector_size = stored_sector_size(record),
                    .settled_size = number_or_zero(record, "settled-size"),
                    .rewrites = number_or_zero(record, "rewrites")};
  if (record.has("left.size")) {
    notes.fingerprint = {record.number("left.size"), record.number("left.samples"),
                         record.text("left.scope"), record.text("left.stamp")};
  }
  return notes;
}

void VolumeNotes::store_in(StateRecord& record) const {
  placement.store_in(record);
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
