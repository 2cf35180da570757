#include "block/write_tracker.h"

#include <algorithm>
#include <boost/dynamic_bitset.hpp>

namespace farblk {
namespace {

constexpr std::uint64_t kMostGrains = 1 << 27;   // Their bits take 16 MiB.
constexpr std::uint64_t kLongestGap = 16 << 10;  // Copying this costs less than another request.

}  // namespace

struct WriteTracker::Bits : boost::dynamic_bitset<> {};

WriteTracker::WriteTracker() : bits_(std::make_unique<Bits>()) {}
WriteTracker::~WriteTracker() = default;

void WriteTracker::start(std::uint64_t size, std::uint32_t block_size) {
  const std::lock_guard lock(mutex_);
  size_ = size;
  grain_ = std::max<std::uint64_t>(block_size, kPageSize);
  while (size / grain_ > kMostGrains) grain_ *= 2;
  bits_->resize(round_up(size, grain_) / grain_, true);
  is_on_ = true;
}

void WriteTracker::stop() {
  const std::lock_guard lock(mutex_);
  is_on_ = false;
  size_ = 0;
  bits_ = std::make_unique<Bits>();
}

void WriteTracker::note_while_on(const Io& io) {
  if (moves_data(io.kind) && !is_in_use_.load(std::memory_order_relaxed)) is_in_use_ = true;
  if (modifies(io.kind)) mark({io.offset, io.length});
}

void WriteTracker::mark(ByteRange range) {
  const std::lock_guard lock(mutex_);
  const std::uint64_t end = std::min(range.end(), size_);
  if (range.offset >= end) return;
  const std::size_t first = range.offset / grain_;
  bits_->set(first, round_up(end, grain_) / grain_ - first, true);
}

std::optional<ByteRange> WriteTracker::take(std::uint64_t offset, std::uint64_t longest) {
  const std::lock_guard lock(mutex_);
  if (offset >= size_) return std::nullopt;
  Bits& bits = *bits_;
  const std::size_t first =
      offset < grain_ ? bits.find_first() : bits.find_next(offset / grain_ - 1);
  if (first == Bits::npos) return std::nullopt;
  const std::size_t limit = std::min(first + longest / grain_, bits.size());
  std::size_t end = first + 1;
  for (std::size_t next = end; next < limit && (next - end) * grain_ <= kLongestGap; ++next) {
    if (bits.test(next)) end = next + 1;
  }
  bits.reset(first, end - first);
  return ByteRange{first * grain_, std::min(end * grain_, size_) - first * grain_};
}

std::uint64_t WriteTracker::changed_bytes() const {
  const std::lock_guard lock(mutex_);
  return std::min(bits_->count() * grain_, size_);
}

}  // namespace farblk
