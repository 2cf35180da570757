#pragma once

#include <string>

#include "core/loop/event_loop.h"
#include "core/process/state_file.h"

namespace farblk {

// What an export knows of its disk before it opens it: from its record, or from the disk of which
// this one is a copy.
struct DiskPast {
  bool was_exported = false;  // So whatever it holds may be a guest's work.
  std::string disk_id;        // If this is set and does not fit, the rest is of another disk.
  std::uint32_t sector_size = 0;

  bool operator==(const DiskPast&) const = default;
};

// How an export wants its volume opened.
struct VolumeRequest {
  std::string name, target;  // For messages.
  bool read_only = false, direct = false, is_raw = false;
  std::string id;
  std::uint32_t sector_size = 0;
  DiskPast past;
  Duration patience{};    // For the lock that a killed daemon may have left behind.
  bool is_found = false;  // Under the search path, so that it is closed whenever it is idle.
  std::optional<StateRecord> forwarded;  // See StoredVolume.
};

// Two exports ask for one disk in ways that cannot both be met.
struct Contradiction : Error {
  using Error::Error;
};

}  // namespace farblk
