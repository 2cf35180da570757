// What the record of a disk's claims says about the disk itself. docs/reliability.md has the
// format.
#pragma once

#include "core/process/state_file.h"

namespace farblk {

// The state in which we have left a disk, by which the writes of other programs show.
struct Fingerprint {
  std::uint64_t size = 0;
  std::uint64_t samples = 0;  // A checksum of a few blocks.
  std::string stamp_scope, stamp;
};

struct VolumeNotes {
  static VolumeNotes from(const StateRecord& record);  // Throws if it is damaged.
  void store_in(StateRecord& record) const;

  std::uint32_t sector_size = 0;  // 0 until it has been decided.
  std::uint64_t settled_size = 0;
  std::uint64_t rewrites = 0;              // How often another program was found to have written.
  std::optional<Fingerprint> fingerprint;  // From a clean close until the next writer.
};

// 0 if the key is missing. Throws if no disk has such sectors.
std::uint32_t stored_sector_size(const StateRecord& record);

}  // namespace farblk
