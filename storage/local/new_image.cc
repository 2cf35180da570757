#include "storage/local/new_image.h"

#include <fcntl.h>
#include <fmt/format.h>

#include "block/mount_table.h"
#include "core/fd.h"
#include "core/image_file.h"
#include "core/process/locations.h"
#include "core/process/state_file.h"
#include "core/system.h"
#include "core/text.h"
#include "storage/local/disk_id.h"
#include "storage/local/file_space.h"
#include "storage/local/snapshot_files.h"

namespace farblk {
namespace {

Error path_is_taken(const std::string& action) {
  return {EEXIST, action, "a file has that name already", "nothing is ever overwritten"};
}

// It has no name until it is complete, so a failure or a crash leaves nothing half-made.
class NewImage final : public NewDisk {
 public:
  explicit NewImage(DiskRecipe recipe) : recipe_(std::move(recipe)) {}

  void begin() override;
  void copy_origin() override;  // It shares all the blocks.
  std::string finish() override;
  void publish() override;
  void discard() override;

 private:
  void grow(std::uint64_t size);
  std::uint64_t size() const;
  std::string action() const { return "cannot create " + printable(path_); }

  DiskRecipe recipe_;
  const std::string& path_ = recipe_.target;
  Fd file_;
  std::string inode_;
};

void NewImage::begin() {
  struct stat status{};
  if (lstat(path_.c_str(), &status) == 0) throw path_is_taken(action());
  if (errno != ENOENT) throw Error(errno, action());
  file_.reset(open(folder_of(path_).c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (file_) return;
  const int code = errno;
  if (code == ENOENT) throw Error(code, action(), "its folder is missing");
  if (code != EOPNOTSUPP) throw Error(code, action());
  throw Error(code, action(), "its filesystem cannot make a file without a name",
              "make the image with 'truncate', and add it as it is");
}

void NewImage::copy_origin() {
  const int file = recipe_.origin->image_file().value_or(ManagedStorage::ImageFile()).descriptor;
  const int code = clone_file(file, file_.get());
  if (code == 0) return;
  if (code == EXDEV) {
    throw Error(code, action(), "it is in another filesystem than its origin",
                "choose a path beside the origin, or copy that with nbdcopy");
  }
  if (code == EOPNOTSUPP) {
    throw Error(EOPNOTSUPP, action(), "its filesystem has no reflinks, unlike XFS and btrfs",
                kFixWithoutReflinks);
  }
  throw Error(code, action(), "its filesystem refuses to clone the origin: " + errno_text(code));
}

std::uint64_t NewImage::size() const {
  struct stat status{};
  if (fstat(file_.get(), &status) != 0) throw Error(errno, action());
  return status.st_size;
}

void NewImage::grow(std::uint64_t size) {
  if (const std::uint64_t present = this->size(); size < present) {
    throw Error(EINVAL, action(), fmt::format("its origin has {} bytes, which do not fit", present),
                "leave out --size, or give a larger one");
  }
  if (ftruncate(file_.get(), static_cast<off_t>(size)) == 0) return;
  const int code = errno;
  throw Error(
      code, action(),
      code == EFBIG ? fmt::format("{} does not fit into one file there", format_size(size)) : "");
}

std::string NewImage::finish() {
  recipe_.origin.reset();
  if (recipe_.size) grow(*recipe_.size);
  if (recipe_.preallocate) preallocate(file_.get(), {0, size()}, action());
  if (!recipe_.snapshot_label.empty()) label_snapshot_file(file_.path(), recipe_.snapshot_label);
  if (fsync(file_.get()) != 0) throw Error(errno, action());
  return inode_ = inode_id(file_.path());
}

void NewImage::publish() {
  if (linkat(AT_FDCWD, file_.path().c_str(), AT_FDCWD, path_.c_str(), AT_SYMLINK_FOLLOW) != 0)
    throw errno == EEXIST ? path_is_taken(action()) : Error(errno, action());
  if (fsync(file_.get()) != 0) throw Error(errno, action());  // For its count of links.
  sync_folder(folder_of(path_));
  file_.reset();
}

void NewImage::discard() {
  file_.reset();
  delete_image(path_, inode_);
}

}  // namespace

std::shared_ptr<NewDisk> prepare_image(DiskRecipe recipe) {
  if (recipe.origin && !recipe.origin->image_file())
    throw Error(EOPNOTSUPP, "its origin is not a file", "it has no reflinks", kFixWithoutReflinks);
  return std::make_shared<NewImage>(std::move(recipe));
}

void refuse_private_folder(const std::string& path) {
  struct statx status{};
  std::string folder = folder_of(path);
  for (; statx(AT_FDCWD, folder.c_str(), 0, STATX_MNT_ID, &status) != 0;
       folder = folder_of(folder)) {
    if (folder == folder_of(folder)) return;
  }
  for (const Mount& mount : mount_table()) {
    if (mount.id != status.stx_mnt_id || mount.root.find("/systemd-private-") == std::string::npos)
      continue;
    throw Error(EINVAL, "cannot use " + printable(path),
                fmt::format("the daemon's {} is private, and systemd deletes it at each restart",
                            printable(mount.folder)),
                "choose a folder that lasts, such as /srv");
  }
}

bool is_image(const std::string& path, const std::string& inode) {
  if (inode.empty()) return false;
  if (access(path.c_str(), F_OK) == 0) return inode_id(path) == inode;
  if (errno == ENOENT) return false;
  throw Error(errno, "cannot look at " + printable(path));
}

void delete_image(const std::string& path, const std::string& inode) {
  if (!is_image(path, inode)) return;
  if (unlink(path.c_str()) != 0) throw Error(errno, "cannot delete " + printable(path));
  sync_folder(folder_of(path));
}

}  // namespace farblk
