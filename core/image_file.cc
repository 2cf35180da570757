#include "core/image_file.h"

#include <linux/fs.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>

namespace farblk {
namespace {

// btrfs clones only between files that agree on this, and images often have it set. It excludes
// the two flags for compression, which a new file inherits from its folder.
void copy_no_cow_flag(int from, int to) {
  int source = 0;
  int flags = 0;
  if (ioctl(from, FS_IOC_GETFLAGS, &source) != 0 || ioctl(to, FS_IOC_GETFLAGS, &flags) != 0) return;
  if (((source ^ flags) & FS_NOCOW_FL) == 0) return;
  // In two steps, since btrfs also checks the new flags against the old ones. If either fails, the
  // clone says so.
  flags &= ~(FS_COMPR_FL | FS_NOCOMP_FL);
  ioctl(to, FS_IOC_SETFLAGS, &flags);
  flags ^= FS_NOCOW_FL;
  ioctl(to, FS_IOC_SETFLAGS, &flags);
}

}  // namespace

int clone_file(int from, int to) {
  copy_no_cow_flag(from, to);
  if (ioctl(to, FICLONE, from) == 0) return 0;
  return errno == ENOTTY ? EOPNOTSUPP : errno;
}

std::optional<ByteRange> next_data(int file, std::uint64_t offset) {
  off_t begin = lseek(file, static_cast<off_t>(offset), SEEK_DATA);
  if (begin < 0 && errno == ENXIO) return std::nullopt;
  if (begin < 0) begin = static_cast<off_t>(offset);
  off_t end = lseek(file, begin, SEEK_HOLE);
  if (end <= begin) end = INT64_MAX;
  return ByteRange{static_cast<std::uint64_t>(begin), static_cast<std::uint64_t>(end - begin)};
}

}  // namespace farblk
