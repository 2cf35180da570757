#include "storage/local/file_mapping.h"

#include <fcntl.h>
#include <sys/mman.h>

#include "core/loop/helpers.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kMappingIdleCheck{2};

// It takes some milliseconds for each GiB, and far longer if that frees a deleted file.
void unmap_later(ConstBytes pages) {
  static auto* const unmapper = new Helpers(1);  // Never destroyed: an exit need not wait for it.
  unmapper->submit([pages] { munmap(const_cast<std::byte*>(pages.data()), pages.size()); });
}

struct WholeFile : MappedBytes {
  WholeFile(std::shared_ptr<const Fd> opened, ConstBytes pages)
      : MappedBytes{.bytes = pages, .file = opened->get(), .keeper = std::move(opened)} {}
  WholeFile(const WholeFile&) = delete;
  WholeFile& operator=(const WholeFile&) = delete;
  ~WholeFile() { unmap_later(bytes); }
};

}  // namespace

std::shared_ptr<const MappedBytes> FileMapper::map(std::uint64_t size) {
  const std::lock_guard lock(mutex_);
  if (auto latest = latest_.lock(); latest && latest->bytes.size() >= size) return latest;
  if (!file_ || !*file_) file_ = std::make_shared<const Fd>(target_.open(O_RDONLY | O_NONBLOCK));
  void* pages = mmap(nullptr, size, PROT_READ, MAP_SHARED, file_->get(), 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, size, MADV_DONTDUMP);  // A disk's contents do not belong in our core dump.
  auto whole = std::make_shared<const WholeFile>(
      file_, ConstBytes(static_cast<const std::byte*>(pages), size));
  latest_ = whole;
  return whole;
}

FileMapping::FileMapping(EventLoop& loop, FileMapper& mapper)
    : mapper_(mapper), idle_check_(loop, [this] {
        has_failed_ = false;
        std::exchange(was_used_, false) ? idle_check_.start(kMappingIdleCheck) : whole_.reset();
      }) {}

bool FileMapping::lend(Io& read, std::uint64_t file_size) {
  if (!whole_ || !fits(read.offset, read.length, whole_->bytes.size())) {
    if (has_failed_) return false;
    idle_check_.start(kMappingIdleCheck);
    auto shared = mapper_.map(file_size);
    has_failed_ = !shared;
    if (has_failed_) return false;
    whole_ = std::make_shared<const MappedBytes>(
        MappedBytes{.bytes = shared->bytes, .file = shared->file, .keeper = shared});
  }
  was_used_ = true;
  *read.mapped = {.bytes = whole_->bytes.subspan(read.offset, read.length),
                  .file = whole_->file,
                  .offset = read.offset,
                  .keeper = whole_};
  // The send would wait for each request's memory in turn. A prefetch raises no signal.
  constexpr std::size_t kCacheLine = 64;
  for (std::size_t at = 0; at < std::min(read.length, kPageSize); at += kCacheLine)
    __builtin_prefetch(&read.mapped->bytes[at], 0, 2);
  return true;
}

}  // namespace farblk
