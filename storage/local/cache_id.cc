#include "storage/local/cache_id.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/sysmacros.h>

#include "core/process/locations.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/local/disk_id.h"
#include "storage/local/filesystem_id.h"
#include "storage/local/probes.h"

namespace farblk {
namespace {

constexpr unsigned kUniqueMountId = 0x4000;  // STATX_MNT_ID_UNIQUE, since Linux 6.8.

// sysfs makes a folder anew with its device or filesystem, with an inode number that it has not
// used before. That is the same in all mount namespaces, of which systemd makes one for each start.
std::string first_folder_id(const std::vector<std::string>& folders) {
  for (const std::string& folder : folders) {
    struct stat status{};
    if (stat(folder.c_str(), &status) == 0) return fmt::format("folder:{}", status.st_ino);
  }
  return {};
}

std::string attachment_id(dev_t device) {
  const std::string folder = first_folder_id({sysfs_folder(device)});
  return folder.empty() ? "" : folder + ":" + read_attribute(whole_disk_folder(device) + "diskseq");
}

std::string superblock_id(dev_t device, int file) {
  if (const std::string uuid = btrfs_uuid(file); !uuid.empty())
    return first_folder_id({"/sys/fs/btrfs/" + uuid});
  const std::string numbers = fmt::format("{}:{}", major(device), minor(device));
  const std::string name = file_name_of(read_link("/sys/dev/block/" + numbers));
  if (name.empty()) return first_folder_id({"/sys/class/bdi/" + numbers});  // Such as NFS or FUSE.
  return first_folder_id({"/sys/fs/ext4/" + name, "/sys/fs/xfs/" + name, "/sys/fs/f2fs/" + name,
                          "/sys/class/bdi/" + numbers + "-fuseblk"});
}

std::string mount_id(int file) {
  struct statx status{};
  const bool is_known = statx(file, "", AT_EMPTY_PATH, kUniqueMountId, &status) == 0 &&
                        (status.stx_mask & kUniqueMountId) != 0;
  return is_known ? fmt::format("mount:{}", status.stx_mnt_id) : "";
}

}  // namespace

std::string identify_cache(const PinnedFile& target, int file) {
  std::string id = target.is_device() ? attachment_id(target.status().st_rdev)
                   // There, the cache is the file.
                   : is_in_tmpfs(target) ? inode_id(target.pinned_path())
                                         : superblock_id(target.status().st_dev, file);
  if (id.empty() && !target.is_device()) id = mount_id(file);
  return boot_id() + ":" + (id.empty() ? to_hex(random_uuid()) : id);
}

}  // namespace farblk
