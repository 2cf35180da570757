// What a mapping knows about its disk, by which it tells whether it may resume.
#pragma once

#include <optional>
#include <string>

#include "core/process/state_file.h"
#include "farblk/types.h"

namespace farblk {

struct Evidence {
  Uuid owner{};           // Random, and kept across restarts.
  std::uint64_t run = 0;  // Counts those restarts.
  bool opened = false;    // Whether the rest is known.
  std::string disk_id;    // Empty with a kernel server.
  std::uint64_t size = 0;
  std::uint32_t block_size = 1;
  bool writable = false;
  Uuid cache_epoch{};
  std::uint64_t generation = 0;
  bool clean = true;          // No answered write can be unflushed.
  int owed_flush_error = 0;   // Of a flush of the mapping's own. The application has not had it.
  bool has_gateways = false;  // Several daemons may offer the disk.

  bool operator==(const Evidence&) const = default;
  StateRecord to_record() const;
  static Evidence from_record(const StateRecord& record);  // Throws if it is damaged.
  // What a starting process begins with: the stored evidence of its predecessor, if any, with the
  // run counted up; otherwise a new owner.
  static Evidence for_new_run(const std::optional<StateRecord>& stored, const Uuid& new_owner);
};

}  // namespace farblk
