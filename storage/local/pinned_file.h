// A file or block device that has been found but not opened for I/O.
#pragma once

#include <sys/stat.h>

#include <string>

#include "core/fd.h"

namespace farblk {

// Pins the inode, so that what was checked is what gets opened.
class PinnedFile {
 public:
  // Both throw unless it is a regular file or a block device.
  static PinnedFile at(const std::string& path);
  // `name` within `subfolder`, if any, within `folder`. No symbolic link or ".." leads out of
  // either.
  static PinnedFile beneath(const std::string& folder, const std::string& subfolder,
                            const std::string& name);
  static void check_can_search();  // Throws if beneath() can never work in this process.
  PinnedFile copy() const;
  // Lets `file`, which is this target opened, pin the inode, so that a disk takes one descriptor
  // and not two. Returns its number.
  int hold_open(Fd file) { return (handle_ = std::move(file)).get(); }

  const std::string& path() const { return path_; }
  // Leads to the inode even if it has been renamed.
  std::string pinned_path() const { return handle_.path(); }
  // What it is called now, with " (deleted)" once that name is gone. It waits for no storage.
  std::string current_path() const;
  const struct stat& status() const { return status_; }  // As it was found.
  bool is_device() const { return S_ISBLK(status_.st_mode); }
  // Equal for all names of one file or device, while it is open.
  std::string key() const;
  // On failure, errno says why.
  Fd open(int flags) const;
  // A value in the device's sysfs folder. Empty if there is none.
  std::string device_attribute(const std::string& name) const;
  // The same for the request queue, which a partition shares with its disk.
  std::uint64_t queue_attribute(const std::string& name) const;

 private:
  PinnedFile(std::string path, Fd handle);

  std::string path_;
  Fd handle_;
  struct stat status_{};
};

// Both end in a slash.
std::string sysfs_folder(dev_t device);
std::string whole_disk_folder(dev_t device);  // The same, but for a partition that of its disk.

}  // namespace farblk
