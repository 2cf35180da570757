#include "daemon/exports/snapshot_label.h"

namespace farblk {

SnapshotLabel SnapshotLabel::of(const ExportDefinition& snapshot) {
  const SnapshotFacts facts = snapshot.snapshot.value_or(SnapshotFacts());
  return {facts.export_name, facts.export_disk_id, facts.export_rewrites, snapshot.past.sector_size,
          facts.rotates};
}

std::optional<SnapshotLabel> SnapshotLabel::parse(const std::string& text) try {
  const StateRecord record = StateRecord::parse(text, "a snapshot's label");
  return SnapshotLabel{record.text("export"), record.text("disk"), record.number("rewrites"),
                       stored_sector_size(record), record.has("rotates")};
} catch (const Error&) {
  return std::nullopt;
}

std::string SnapshotLabel::text() const {
  StateRecord record;
  record.set("export", export_name);
  record.set("disk", disk_id);
  record.set("rewrites", rewrites);
  record.set("sector-size", sector_size);
  if (rotates) record.set("rotates", 1);
  return record.serialize();
}

ExportDefinition snapshot_of(const ExportEntry& origin, const std::string& name) {
  Volume& volume = *origin.exported->volume;
  SnapshotFacts facts{origin.spec.name, origin.spec.target};
  tie_to_origin(facts, volume);
  ExportSpec present = origin.spec;
  present.move_to(origin.place_of_disk());
  return {.spec = {.name = origin.spec.name + "@" + name,
                   .target = volume.storage()->snapshot_target(name),
                   .read_only = true,
                   .direct = present.direct,
                   .sector_size = origin.spec.sector_size},
          .origin = ExportOrigin::store,
          .snapshot = std::move(facts),
          .past = {true, "", volume.notes().sector_size}};
}

bool lies_beside(const ExportEntry& origin, const ExportDefinition& snapshot) {
  return !origin.has_ever_moved() || origin.exported->volume->storage()->snapshot_target(
                                         snapshot.snapshot_name()) == snapshot.spec.target;
}

void tie_to_origin(SnapshotFacts& snapshot, Volume& origin) {
  snapshot.export_disk_id = origin.id();
  snapshot.export_rewrites = origin.notes().rewrites;
}

}  // namespace farblk
