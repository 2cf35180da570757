#include "storage/local/blocking_file.h"

#include <fcntl.h>
#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/page_pipe.h"

namespace farblk {
namespace {

constexpr std::uint64_t kPieceSize = 128 << 20;
constexpr std::uint64_t kLongestTransfer = 1 << 20;
constexpr std::uint64_t kZeroBufferSize = 1 << 20;

bool is_unsupported(int error) {
  return error == EOPNOTSUPP || error == ENOSYS || error == EINVAL || error == ENOTTY;
}

}  // namespace

int BlockingFile::advance(Io& io, std::uint64_t& progress, Patience patience) const {
  Range range{io.offset + progress, io.length - progress};
  if (PagePipe* pipe = std::exchange(io.pipe, nullptr);
      pipe != nullptr && pipe->fill(file_, io.offset, io.length)) {
    progress = io.length;
    return 0;
  }
  if (io.kind == IoKind::trim || io.kind == IoKind::zero) {
    range.length = std::min(range.length, kPieceSize - range.offset % kPieceSize);
  }
  if (moves_data(io.kind)) range.length = std::min(range.length, kLongestTransfer);
  if (io.kind == IoKind::read && patience == Patience::none) {
    const int error = read_cached(io.data + progress, range);
    if (error == 0) progress += range.length;
    return error;
  }
  const std::uint64_t start = std::exchange(progress, progress + range.length);
  switch (io.kind) {
    case IoKind::read:
    case IoKind::write:
      return transfer(io.kind, io.data + start, range);
    case IoKind::flush:
      return fdatasync(file_) == 0 ? 0 : errno;
    case IoKind::trim:
      return trim(range);
    case IoKind::zero:
      return zero(io, range);
    case IoKind::prefetch:
      // Reading further ahead would only push out of the cache what was just brought in.
      posix_fadvise(file_, static_cast<off_t>(range.offset),
                    static_cast<off_t>(std::min(range.length, kPieceSize)), POSIX_FADV_WILLNEED);
      return 0;
    case IoKind::extents:
      return map_extents(io);
  }
  return EINVAL;
}

int BlockingFile::transfer(IoKind kind, std::byte* data, Range range) const {
  // A write to the last byte would give a truncated file its old size back, and leave no trace.
  if (kind == IoKind::write && range.end() >= size_.known()) {
    size_.look_for_shrink();
    if (range.end() > size_.known()) return ENOSPC;
  }
  for (std::uint64_t moved = 0; moved < range.length;) {
    const auto offset = static_cast<off_t>(range.offset + moved);
    const ssize_t count = kind == IoKind::read
                              ? pread(file_, data + moved, range.length - moved, offset)
                              : pwrite(file_, data + moved, range.length - moved, offset);
    if (count == 0) return EIO;  // The file has shrunk.
    if (count < 0 && errno != EINTR) return errno;
    if (count > 0) moved += count;
  }
  return 0;
}

int BlockingFile::read_cached(std::byte* data, Range range) const {
  const iovec buffer{data, range.length};
  const ssize_t count = preadv2(file_, &buffer, 1, static_cast<off_t>(range.offset), RWF_NOWAIT);
  return std::cmp_equal(count, range.length) ? 0 : EAGAIN;  // A read that waits finds any error.
}

int BlockingFile::allocate(int mode, Range range) const {
  const int result = TEMP_FAILURE_RETRY(fallocate(file_, mode | FALLOC_FL_KEEP_SIZE,
                                                  static_cast<off_t>(range.offset),
                                                  static_cast<off_t>(range.length)));
  return result == 0 ? 0 : errno;
}

BlockingFile::Range BlockingFile::whole_units(Range range) const {
  const std::uint64_t unit = traits_.device_unit;
  const std::uint64_t first = (range.offset + unit - 1) / unit * unit;
  const std::uint64_t last = range.end() / unit * unit;
  return first < last ? Range{first, last - first} : Range{range.offset, 0};
}

int BlockingFile::trim(Range range) const {
  int error = 0;
  if (!traits_.is_device) {
    error = allocate(FALLOC_FL_PUNCH_HOLE, range);
  } else if (const Range inner = whole_units(range); inner.length > 0) {
    std::array<std::uint64_t, 2> argument{inner.offset, inner.length};
    if (ioctl(file_, BLKDISCARD, argument.data()) != 0) error = errno;
  }
  return is_unsupported(error) ? 0 : error;
}

int BlockingFile::zero(const Io& io, Range range) const {
  const int error =
      traits_.is_device ? zero_device_quickly(io, range) : zero_file_quickly(io.no_hole, range);
  if (!is_unsupported(error)) return error;
  return io.fast_only ? ENOTSUP : write_zeroes(range);
}

int BlockingFile::zero_file_quickly(bool no_hole, Range range) const {
  int error = allocate(no_hole ? FALLOC_FL_ZERO_RANGE : FALLOC_FL_PUNCH_HOLE, range);
  if (!is_unsupported(error)) return error;
  if (!no_hole) return allocate(FALLOC_FL_ZERO_RANGE, range);
  // As on tmpfs. The first step changes no data, and shows whether the last one can work.
  error = allocate(0, range);
  if (error == 0) error = allocate(FALLOC_FL_PUNCH_HOLE, range);
  return error == 0 ? allocate(0, range) : error;
}

int BlockingFile::zero_device_quickly(const Io& io, Range range) const {
  const Range inner = whole_units(range);
  // Asked up front, because a failed attempt has already dropped the range's dirty pages.
  if (inner.length == 0 || (io.fast_only && !traits_.device_zeroes)) return EOPNOTSUPP;
  const bool may_unmap = traits_.device_zeroes && !io.no_hole;
  int error = may_unmap ? allocate(FALLOC_FL_PUNCH_HOLE, inner) : EOPNOTSUPP;
  if (is_unsupported(error)) error = allocate(FALLOC_FL_ZERO_RANGE, inner);
  if (error == 0) error = write_zeroes({range.offset, inner.offset - range.offset});
  return error == 0 ? write_zeroes({inner.end(), range.end() - inner.end()}) : error;
}

int BlockingFile::write_zeroes(Range range) const {
  static const Region zeroes(kZeroBufferSize);
  for (std::uint64_t offset = range.offset; offset < range.end(); offset += kZeroBufferSize) {
    const Range part{offset, std::min(kZeroBufferSize, range.end() - offset)};
    if (const int error = transfer(IoKind::write, zeroes.bytes().data(), part)) return error;
  }
  return 0;
}

int BlockingFile::map_extents(Io& io) const {
  const auto end = static_cast<off_t>(io.offset + io.length);
  auto position = static_cast<off_t>(io.offset);
  std::size_t count = 0;
  while (position < end && count < io.extents.size()) {
    off_t next = traits_.is_device ? position : lseek(file_, position, SEEK_DATA);
    if (next < 0 && errno == ENXIO) {
      if (lseek(file_, 0, SEEK_END) < end) return EIO;  // The file has shrunk.
      next = end;
    }
    const bool hole = next > position;
    if (next == position && !traits_.is_device) next = lseek(file_, position, SEEK_HOLE);
    // Whatever is in doubt counts as data.
    next = next <= position ? end : std::min(next, end);
    io.extents[count++] = {static_cast<std::uint64_t>(next - position), hole, hole};
    position = next;
  }
  io.extents = io.extents.first(count);
  return 0;
}

}  // namespace farblk
