// What tells one disk from every other, across reboots, so that no mapping resumes on the wrong
// one.
#pragma once

#include <string>
#include <vector>

#include "storage/local/pinned_file.h"

namespace farblk {

struct DiskIds {
  std::string current;
  std::string derived;              // The same, unless the operator has given it one.
  std::vector<std::string> former;  // See Storage::former_ids.
  bool is_lasting = true;           // Said of the derived one.
};

// `file` is the target, opened. Without a `given_id`, it warns if it has to settle for an id that a
// reboot or a remount changes.
DiskIds identify_disk(const PinnedFile& target, int file, const std::string& given_id);
// See ManagedStorage::may_replace(). `has_stable_name`: it was not found by a name that the kernel
// deals out, as /dev/sdb is.
bool may_replace_disk(const DiskIds& ids, const std::string& earlier_id, bool has_stable_name);
// Tells a file from all that were ever in its filesystem. Empty if it is missing, or nothing does.
std::string inode_id(const std::string& path);
std::string boot_id();

}  // namespace farblk
