#include "client/backup/file_disk.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "core/image_file.h"
#include "core/system.h"

namespace farblk {
namespace {

constexpr std::uint64_t kStride = 1 << 20, kShortestDirectWrite = 64 << 10;

int write_bytes(int file, ConstBytes bytes, std::uint64_t offset) {
  for (ConstBytes rest = bytes; !rest.empty();) {
    const ssize_t count = TEMP_FAILURE_RETRY(pwrite(
        file, rest.data(), rest.size(), static_cast<off_t>(offset + bytes.size() - rest.size())));
    if (count < 0) return errno;
    rest = rest.subspan(count);
  }
  return 0;
}

// Holes need neither be written nor read.
int for_each_stride_of_data(int file, ByteRange range, const std::function<int(ByteRange)>& work) {
  for (auto data = next_data(file, range.offset); data && data->offset < range.end();) {
    const std::uint64_t end = std::min(data->end(), range.end());
    for (std::uint64_t offset = data->offset; offset < end; offset += kStride) {
      if (const int error = work({offset, std::min(kStride, end - offset)})) return error;
    }
    data = next_data(file, end);
  }
  return 0;
}

int write_zeroes(int file, ByteRange range) {
  if (fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(range.offset),
                static_cast<off_t>(range.length)) == 0)
    return 0;
  if (errno != EOPNOTSUPP) return errno;
  return for_each_stride_of_data(file, range, [file](ByteRange part) {
    return write_bytes(file, std::vector<std::byte>(part.length), part.offset);
  });
}

// With zeroes, if there is no `data`.
int compare_bytes(int file, ByteRange range, const std::byte* data) {
  std::vector<std::byte> present(range.length);
  if (const int error = read_exactly(file, present, range.offset)) return error;
  const bool is_equal =
      data != nullptr ? std::memcmp(present.data(), data, range.length) == 0 : is_all_zero(present);
  return is_equal ? 0 : FileDisk::kDiffers;
}

}  // namespace

FileDisk::FileDisk(EventLoop& loop, const Fd& file, std::uint64_t size, Mode mode)
    : file_(file.get()), size_(size), mode_(mode), helpers_(loop, 16) {
  if (mode == Mode::write)
    direct_file_.reset(open(file.path().c_str(), O_WRONLY | O_DIRECT | O_CLOEXEC));
}

// A direct write costs no copy, and pushes nothing else out of the machine's memory.
void FileDisk::submit(Io& io) {
  const bool is_direct =
      direct_file_ && io.length >= kShortestDirectWrite && io.data != nullptr &&
      (io.offset | io.length | std::bit_cast<std::uintptr_t>(io.data)) % kPageSize == 0;
  helpers_.fetch(
      [file = is_direct ? direct_file_.get() : file_, mode = mode_,
       range = ByteRange{io.offset, io.length}, data = io.data] {
        if (mode == Mode::write)
          return data != nullptr ? write_bytes(file, {data, range.length}, range.offset)
                                 : write_zeroes(file, range);
        if (data != nullptr) return compare_bytes(file, range, data);
        return for_each_stride_of_data(
            file, range, [file](ByteRange part) { return compare_bytes(file, part, nullptr); });
      },
      [this, &io](int error, const Error* failure) {
        if (error == kDiffers) first_difference_ = std::min(first_difference_, io.offset);
        io.finish(failure != nullptr ? failure->code() : error);
      });
}

}  // namespace farblk
