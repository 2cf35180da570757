#include "block/disk_copy.h"

#include <algorithm>

namespace farblk {
namespace {

constexpr std::size_t kMostTransfers = 128;
constexpr std::uint64_t kLongestRead = 1 << 20;
constexpr std::uint64_t kLongestZeroing = 64 << 20;  // A device may have to write it all.

}  // namespace

DiskCopy::DiskCopy(Disk& source, Disk& target, bool keeps_allocated, std::function<void()> changed)
    : source_(source),
      target_(target),
      keeps_allocated_(keeps_allocated),
      changed_(std::move(changed)) {}

void DiskCopy::add(Part part) {
  if (is_cancelled_ || part.range.length == 0 || (part.is_zero && part.is_blank)) return;
  parts_.push_back(part);
  if (!part.is_zero) bytes_left_ += part.range.length;
  start_transfers();
}

void DiskCopy::cancel() {
  is_cancelled_ = true;
  parts_.clear();
}

void DiskCopy::start_transfers() {
  while (!parts_.empty() && transfers_.in_use() < kMostTransfers) {
    const Part part = parts_.front();
    const ByteRange range{
        part.range.offset,
        std::min(part.range.length, part.is_zero ? kLongestZeroing : kLongestRead)};
    const Bytes buffer = part.is_zero ? Bytes() : arena_.allocate(range.length);
    if (!part.is_zero && buffer.empty()) return;
    parts_.front().range = {range.end(), part.range.length - range.length};
    if (range.end() == part.range.end()) parts_.pop_front();

    Transfer& transfer = transfers_.take();
    transfer.copy = this;
    transfer.offset = range.offset;
    transfer.length = range.length;
    transfer.buffer = buffer;
    transfer.data = buffer.data();
    transfer.is_blank = part.is_blank;
    if (part.is_zero) {
      write(transfer, range, true);
      continue;
    }
    transfer.done = [](Io& io) {
      auto& read = static_cast<Transfer&>(io);
      read.copy->on_read(read);
    };
    ++reads_;
    source_.submit(transfer);
  }
}

void DiskCopy::on_read(Transfer& transfer) {
  --reads_;
  note_result(transfer.error, false);
  const std::uint64_t block = std::max<std::uint64_t>(kPageSize, target_.geometry().block_size);
  const auto is_zero_at = [&](std::uint64_t at) {
    return is_all_zero({transfer.data + at, std::min(block, transfer.length - at)});
  };
  for (std::uint64_t end = 0; !is_cancelled_ && end < transfer.length;) {
    const std::uint64_t begin = end;
    const bool is_zero = is_zero_at(begin);
    while (end < transfer.length && is_zero_at(end) == is_zero)
      end = std::min(end + block, transfer.length);
    if (!is_zero || !transfer.is_blank)
      write(transfer, {transfer.offset + begin, end - begin}, is_zero);
  }
  end_if_written(transfer);
}

void DiskCopy::write(Transfer& transfer, ByteRange range, bool is_zero) {
  Write& write = writes_.take();
  write.transfer = &transfer;
  write.kind = is_zero ? IoKind::zero : IoKind::write;
  write.no_hole = keeps_allocated_;
  write.offset = range.offset;
  write.length = range.length;
  write.data = is_zero ? nullptr : transfer.data + (range.offset - transfer.offset);
  write.done = [](Io& io) {
    auto& ended = static_cast<Write&>(io);
    ended.transfer->copy->on_written(ended);
  };
  ++transfer.writes;
  target_.submit(write);
}

void DiskCopy::on_written(Write& write) {
  writes_.give_back(write);
  note_result(write.error, true);
  --write.transfer->writes;
  end_if_written(*write.transfer);
}

void DiskCopy::note_result(int error, bool is_of_target) {
  if (error == 0 || failure_) return;
  failure_ = {error, is_of_target};
  cancel();
}

void DiskCopy::end_if_written(Transfer& transfer) {
  if (transfer.writes == 0) {
    if (!transfer.buffer.empty()) {
      bytes_copied_ += transfer.length;
      bytes_left_ -= transfer.length;
      arena_.release(transfer.buffer);
    }
    transfers_.give_back(transfer);
    start_transfers();
  }
  changed_();
}

}  // namespace farblk
