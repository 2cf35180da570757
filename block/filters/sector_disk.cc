#include "block/filters/sector_disk.h"

#include <algorithm>
#include <cstring>

namespace farblk {
namespace {

// Direct I/O needs aligned memory, so data that is not in whole blocks goes through these.
constexpr std::uint64_t kBounceSize = 256 << 10;
constexpr std::size_t kMaxBounceBuffers = 32;

}  // namespace

Geometry with_sectors(Geometry storage, std::uint32_t sector_size) {
  storage.size -= storage.size % std::max(storage.block_size, sector_size);
  storage.preferred_block_size =
      std::max({storage.preferred_block_size, storage.block_size, sector_size});
  storage.block_size = sector_size;
  return storage;
}

SectorDisk::Job::Job(SectorDisk& owner) : disk(owner) {
  loop = &owner.loop_;
  step.job = this;
  step.done = [](Io& done) {
    Job& self = *static_cast<Step&>(done).job;
    self.disk.on_step_done(self);
  };
}

SectorDisk::SectorDisk(EventLoop& loop, std::shared_ptr<Disk> view, std::uint32_t sector_size,
                       RangeLock& lock)
    : loop_(loop),
      sector_size_(sector_size),
      block_size_(view->geometry().block_size),
      lock_(lock),
      completer_(loop),
      view_(std::move(view)) {}

void SectorDisk::submit(Io& io) {
  if (block_size_ <= sector_size_ || io.kind == IoKind::flush ||
      (is_aligned(io) && !modifies(io.kind))) {
    return view_->submit(io);
  }
  if (const auto result = result_without_storage(io)) return completer_.finish_later(io, *result);
  Job& job = jobs_.take(*this);
  job.io = &io;
  job.position = io.offset;
  job.begin = round_down(io.offset, block_size_);
  job.end = round_up(io.offset + io.length, block_size_);
  job.is_exclusive = !is_aligned(io) && io.kind != IoKind::trim;
  if (!modifies(io.kind) || lock_.acquire(job)) start(job);
}

std::optional<int> SectorDisk::result_without_storage(Io& io) const {
  if (io.kind == IoKind::zero && io.fast_only && !is_aligned(io)) return ENOTSUP;
  if (io.kind == IoKind::trim &&
      round_up(io.offset, block_size_) >= round_down(io.offset + io.length, block_size_))
    return 0;
  if (io.kind == IoKind::extents && (io.offset % block_size_ != 0 || io.length < block_size_)) {
    // Calling it data is always true enough, and the client asks again for the rest.
    io.extents = io.extents.first(1);
    io.extents[0] = {.length =
                         std::min(io.length, round_up(io.offset + 1, block_size_) - io.offset)};
    return 0;
  }
  return std::nullopt;
}

// A buffer is taken only once the lock is held, so that whoever has one can finish.
void SectorDisk::start(Job& job) {
  const Io& io = *job.io;
  const std::uint64_t end = io.offset + io.length;
  if (io.kind == IoKind::prefetch) return submit_step(job, io.kind, job.begin, job.end);
  if (is_aligned(io) || io.kind == IoKind::trim || io.kind == IoKind::extents) {
    return submit_step(job, io.kind, round_up(io.offset, block_size_),
                       round_down(end, block_size_));
  }
  if (buffers_.in_use() >= kMaxBounceBuffers) return awaiting_buffers_.push_back(job.step);
  job.buffer = &buffers_.take(kBounceSize);
  take_step(job);
}

void SectorDisk::take_step(Job& job) {
  const Io& io = *job.io;
  const std::uint64_t begin = round_down(job.position, block_size_);
  const std::uint64_t whole_end = round_down(io.offset + io.length, block_size_);
  if (io.kind == IoKind::read) {
    submit_step(job, IoKind::read, begin, std::min(job.end, begin + kBounceSize));
  } else if (job.position != begin || begin == whole_end) {
    submit_step(job, IoKind::read, begin, begin + block_size_);  // To modify part of it.
  } else if (io.kind == IoKind::zero) {
    submit_step(job, IoKind::zero, begin, whole_end);
  } else {
    const std::uint64_t length = std::min(whole_end - begin, kBounceSize);
    std::memcpy(job.buffer->bytes().data(), io.data + (begin - io.offset), length);
    submit_step(job, IoKind::write, begin, begin + length);
  }
}

void SectorDisk::submit_step(Job& job, IoKind kind, std::uint64_t begin, std::uint64_t end) {
  Io& step = job.step;
  step.kind = kind;
  step.no_hole = job.io->no_hole;
  step.fast_only = job.io->fast_only;
  step.offset = begin;
  step.length = end - begin;
  step.data = job.buffer != nullptr ? job.buffer->bytes().data() : job.io->data;
  step.extents = job.io->extents;
  view_->submit(step);
}

void SectorDisk::on_step_done(Job& job) {
  Io& io = *job.io;
  const Io& step = job.step;
  io.extents = step.extents;
  if (step.error != 0 || job.buffer == nullptr) return finish(job, step.error);

  const std::uint64_t reached = std::min(io.offset + io.length, step.offset + step.length);
  if (step.kind == IoKind::read) {
    const Bytes part(step.data + (job.position - step.offset), reached - job.position);
    const std::uint64_t done = job.position - io.offset;
    if (io.kind == IoKind::read) {
      std::ranges::copy(part, io.data + done);
    } else if (io.kind == IoKind::write) {
      std::copy_n(io.data + done, part.size(), part.begin());
    } else {
      std::ranges::fill(part, std::byte{0});
    }
    if (modifies(io.kind))
      return submit_step(job, IoKind::write, step.offset, step.offset + step.length);
  }
  job.position = reached;
  reached == io.offset + io.length ? finish(job, 0) : take_step(job);
}

void SectorDisk::finish(Job& job, int error) {
  Io& io = *job.io;
  if (modifies(io.kind)) lock_.release(job);
  if (job.buffer != nullptr) {
    buffers_.give_back(*std::exchange(job.buffer, nullptr));
    if (const Job::Step* next = awaiting_buffers_.pop_front()) start(*next->job);
  }
  jobs_.give_back(job);
  io.finish(error);
}

}  // namespace farblk
