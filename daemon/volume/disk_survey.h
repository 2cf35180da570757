// A look at a disk before anyone gets it: whether it is a raw disk at all, which sectors it has,
// and whether another program has written to it since we left it. Every call may block.
#pragma once

#include "daemon/volume/stored_volume.h"
#include "daemon/volume/volume_request.h"
#include "storage/managed_storage.h"

namespace farblk {

struct DiskSurvey {
  // Throws if the disk must not be served.
  static DiskSurvey of(ManagedStorage& storage, const VolumeRequest& request,
                       const StoredVolume& stored, bool is_dry_run);

  VolumeNotes notes;
  bool was_rewritten = false;
  std::uint32_t imposed_sector_size = 0;  // 0 if that of the storage will do.
  std::optional<Space> space;
};

// The last look, at a disk that is flushed and has no writer.
struct DiskFarewell {
  static DiskFarewell of(ManagedStorage& storage, const VolumeNotes& notes, bool may_forget);

  bool is_record_needless = false;         // A survey without it would come to the same result.
  std::optional<Fingerprint> fingerprint;  // Empty if it cannot be taken.
};

}  // namespace farblk
