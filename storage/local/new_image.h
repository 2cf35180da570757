// Making and deleting image files. Every call may block, and throws on failure.
#pragma once

#include <cstdint>
#include <string>

#include "core/fd.h"

namespace farblk {

inline constexpr std::string_view kFixWithoutReflinks =
    "have LVM or ZFS take the snapshot inside 'farblk freeze EXPORT -- COMMAND'";

// It has no name until it is complete, so a failure or a crash leaves nothing half-made.
class NewImage {
 public:
  explicit NewImage(std::string path) : path_(std::move(path)) {}

  void begin();  // Refuses a path that is taken.
  // Shares all the blocks of `file`, which must be in the same filesystem.
  void clone(int file);
  void grow(std::uint64_t size);
  void preallocate();
  // Makes the contents durable. Returns the file's inode_id().
  std::string finish(bool read_only);
  void publish();  // Gives it its name, durably, but never in the place of another file.
  void discard();  // At any stage.

 private:
  std::uint64_t size() const;
  std::string action() const;
  std::string pinned_path() const { return "/proc/self/fd/" + std::to_string(file_.get()); }

  std::string path_;
  Fd file_;
  std::string inode_;
};

// Throws for a path in a folder that a unit has for itself, as with PrivateTmp=.
void refuse_private_folder(const std::string& path);
// Whether `path` leads to the file that NewImage::finish() described.
bool is_image(const std::string& path, const std::string& inode);
// Leaves any other file alone.
void delete_image(const std::string& path, const std::string& inode);

}  // namespace farblk
