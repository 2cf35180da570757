// Finds out who on this machine uses a file or a block device, in order to name them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace farblk {

struct LoopDevice {
  std::string name;          // "loop0".
  std::string backing_path;  // As the kernel tells it now, so with " (deleted)" if that is so.
  std::uint64_t begin = 0, end = 0;  // The part of the backing file that it covers.

  // Such as "the loop device /dev/loop0 (/dev/loop0p1 is mounted on /mnt)".
  std::string describe() const;
};

// Those that are attached. It reads only sysfs, so storage that hangs cannot hold it up.
std::vector<LoopDevice> loop_devices();

// For a whole disk such as "nbd0", with its partitions: a clause such as "/dev/nbd0p1 is mounted on
// /mnt". Empty if it finds nobody, which proves nothing: it sees neither all of the kernel's users
// nor, without privileges, the processes of other users.
std::string describe_user_of_disk(const std::string& name);
// The same for an image at a path without links, which `file` has open. It finds other processes
// by their locks too, and leaves out the locks of `file` itself.
enum class Readers : std::uint8_t { count, ignore };
std::string describe_user_of_file(const std::string& path, int file,
                                  Readers readers = Readers::count);

// Why a disk cannot be taken away, never empty. It is known to be open, unless there is a `doubt`.
std::string explain_busy_disk(const std::string& name, const std::string& doubt);

}  // namespace farblk
