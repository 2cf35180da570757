#include "storage/local/disk_size.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>

#include "core/text.h"

namespace farblk {

DiskSize::DiskSize(const PinnedFile& target, int file, std::uint32_t block_size)
    : target_(target), file_(file), block_size_(block_size), known_(measure()) {}

std::optional<std::uint64_t> DiskSize::try_to_measure() const {
  if (target_.is_device()) {
    std::uint64_t size = 0;
    return ioctl(file_, BLKGETSIZE64, &size) == 0 ? std::optional(size) : std::nullopt;
  }
  // Without syncing, so that a network filesystem that hangs does not take the caller along.
  struct statx status{};
  if (statx(file_, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_SIZE, &status) != 0)
    return std::nullopt;
  return status.stx_size;
}

std::uint64_t DiskSize::measure() const {
  if (const auto size = try_to_measure()) return *size;
  throw Error(errno, "cannot find the size of " + printable(target_.path()));
}

void DiskSize::look_for_shrink() {
  // In this order, or growth between the two would look like a shrink.
  std::uint64_t before = known();
  const std::uint64_t size = try_to_measure().value_or(before);
  if (size >= before || !known_.compare_exchange_strong(before, size - size % block_size_)) return;
  std::uint64_t none = 0;
  before_shrink_.compare_exchange_strong(none, before);
}

}  // namespace farblk
