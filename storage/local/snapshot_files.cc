#include "storage/local/snapshot_files.h"

#include <dirent.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <array>

#include "core/process/locations.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/local/disk_id.h"

namespace farblk {
namespace {

constexpr const char* kLabelAttribute = "user.farblk.snapshot";
constexpr mode_t kSnapshotMode = 0400;

std::string label_of(const std::string& path) {
  std::array<char, 4096> text{};
  const ssize_t size = getxattr(path.c_str(), kLabelAttribute, text.data(), text.size());
  return {text.data(), static_cast<std::size_t>(std::max<ssize_t>(size, 0))};
}

}  // namespace

// Each image of a folder does this at a start, so the other names are neither copied nor sorted.
std::vector<FoundSnapshot> find_snapshot_files(const std::string& image_path) {
  const std::string folder = folder_of(image_path);
  const std::string prefix = file_name_of(image_path) + "@";
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), closedir);
  if (!listing) throw Error(errno, "cannot look for snapshots in " + printable(folder));
  std::vector<FoundSnapshot> found;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this listing.
  while (const dirent* entry = readdir(listing.get())) {
    const std::string_view file = entry->d_name;
    if (!file.starts_with(prefix)) continue;
    const std::string name(file.substr(prefix.size()));
    const std::string path = std::string(image_path).append("@").append(name);
    struct stat status{};
    if (lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    std::string label = label_of(path);
    const bool may_be_ours = !label.empty() || (status.st_mode & ALLPERMS) == kSnapshotMode;
    found.push_back(
        {name, inode_id(path), std::move(label), microseconds_of(status.st_mtim), may_be_ours});
  }
  return found;
}

void label_snapshot_file(const std::string& path, const std::string& label) {
  chmod(path.c_str(), S_IRUSR | S_IWUSR);  // Its owner may set an attribute only with this right.
  const int result = label.empty()
                         ? removexattr(path.c_str(), kLabelAttribute)
                         : setxattr(path.c_str(), kLabelAttribute, label.data(), label.size(), 0);
  int error = result == 0 || errno == ENOTSUP || errno == ENODATA ? 0 : errno;
  if (chmod(path.c_str(), kSnapshotMode) != 0) error = errno;
  if (error != 0) throw Error(error, "cannot label the snapshot " + printable(path));
}

}  // namespace farblk
