// What the daemon knows about an export, beside what its clients get.
#pragma once

#include <fmt/format.h>

#include <optional>

#include "core/log.h"
#include "core/text.h"
#include "daemon/exports/export.h"
#include "daemon/exports/export_spec.h"
#include "daemon/volume/volume_request.h"

namespace farblk {

enum class ExportOrigin : std::uint8_t {
  settings,
  control_socket,  // The add_export attribute, which lasts until the daemon stops.
  search_path,
  store,
};

inline constexpr std::string_view kCommandLine = "the command line";

struct SnapshotFacts {
  // It has the access rules of the export with this name, as long as that has this target and disk.
  std::string export_name, export_target;
  std::uint64_t taken_at = 0;  // Unix time.
  std::chrono::microseconds pause{};
  std::string export_disk_id;  // Empty in the oldest records, until that disk is next open.
  std::uint64_t export_rewrites = 0;
  std::uint64_t taken_at_fraction = 0;  // In microseconds.
  bool rotates = false;                 // It was taken with --keep.
};

struct ExportDefinition {
  ExportSpec spec;  // Without a target if its record is damaged.
  ExportOrigin origin = ExportOrigin::settings;
  std::string place;  // Where it is defined, for messages.
  std::optional<SnapshotFacts> snapshot;
  std::string made_id;  // If the daemon made it: see NewDisk::finish().
  DiskPast past;
  std::uint64_t rewrites = 0;  // Those of its disk when it was added. See VolumeNotes.

  std::string snapshot_name() const { return spec.name.substr(spec.name.rfind('@') + 1); }
};

struct ExportEntry : ExportDefinition {
  std::shared_ptr<const Export> exported;  // Null while it is unavailable,
  std::string obstacle;                    // and then this says why.
  bool is_being_opened = false;            // For the first time, or in an attempt that takes long.
  std::string disk_key;                    // Of the Source that the last attempt found, if any.

  bool has_ever_moved() const { return exported && exported->volume->notes().placement.is_known(); }
  // Where its disk is. After a move, its definition may still name a storage that the disk has
  // left.
  const std::string& place_of_disk() const {
    if (!has_ever_moved()) return spec.target;
    const Placement& placement = exported->volume->notes().placement;
    return placement.storage_id == exported->storage_id ? spec.target : placement.place;
  }
};

// Otherwise the clients of a new disk could read the snapshots of an old one.
inline bool is_origin_of(const ExportEntry& origin, const SnapshotFacts& snapshot) {
  if (origin.spec.target != snapshot.export_target && !origin.has_ever_moved()) return false;
  if (snapshot.export_disk_id.empty()) return origin.past.disk_id.empty();
  const std::string& id = origin.exported ? origin.exported->volume->id() : origin.past.disk_id;
  return id == snapshot.export_disk_id && origin.rewrites <= snapshot.export_rewrites;
}

inline void warn_of_orphan(const std::string& snapshot_name) {
  log::warning(
      "the snapshot {0} stays orphaned, since it may be of another disk; if this disk's clients "
      "may read it, run 'farblk set exports/{0}/accept_disk 1'",
      snapshot_name);
}

inline Error of_export(const std::string& name, const Error& error) {
  return {error.code(), "export " + printable(name), error.what()};
}

inline Error defined_twice(const std::string& name, std::string_view place,
                           std::string_view other_place) {
  return {EEXIST, fmt::format("{}: export {}", printable(place), printable(name)),
          fmt::format("another export has that name, from {}", printable(other_place)),
          "remove or rename one of them"};
}

}  // namespace farblk
