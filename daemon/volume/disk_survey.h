// A look at a disk before anyone gets it: whether it is a raw disk at all, which sectors it has,
// and whether another program has written to it since we left it. Every call may block.
#pragma once

#include "daemon/exports/export_spec.h"
#include "daemon/volume/disk_past.h"
#include "daemon/volume/volume_record.h"
#include "storage/managed_storage.h"

namespace farblk {

struct DiskSurvey {
  // Throws if the disk must not be served. `record` is that of its claims.
  static DiskSurvey of(ManagedStorage& storage, const ExportSpec& spec, DiskPast past,
                       const std::optional<StateRecord>& record, bool is_dry_run);

  VolumeNotes notes;
  bool was_rewritten = false;
  std::uint32_t imposed_sector_size = 0;  // 0 if that of the storage will do.
  std::optional<Space> space;
};

// For a disk that is flushed and has no writer. Empty if it cannot be taken.
std::optional<Fingerprint> take_fingerprint(ManagedStorage& storage);

}  // namespace farblk
