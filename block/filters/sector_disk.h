// Gives a disk the sector size that the operator chose. Where the storage has larger blocks, a
// write to part of one reads the block, modifies it and writes it back.
#pragma once

#include <optional>

#include "block/completer.h"
#include "block/filters/range_lock.h"
#include "core/pool.h"

namespace farblk {

// Leaves out a last sector, or a last block of the storage, that is not whole.
Geometry with_sectors(Geometry storage, std::uint32_t sector_size);

// It ignores FUA, like the view beneath it. All views of one storage must share `lock`.
class SectorDisk final : public Disk {
 public:
  SectorDisk(EventLoop& loop, std::shared_ptr<Disk> view, std::uint32_t sector_size,
             RangeLock& lock);

  Geometry geometry() const override { return with_sectors(view_->geometry(), sector_size_); }
  void submit(Io& io) override;

 private:
  // Carries out one request as a series of steps, each in whole blocks.
  struct Job final : RangeLock::Holder {
    struct Step : Io {
      Job* job = nullptr;
    };

    explicit Job(SectorDisk& owner);
    void on_granted() override { disk.start(*this); }

    SectorDisk& disk;
    Io* io = nullptr;
    std::uint64_t position = 0;  // Of the first byte that is not done.
    Region* buffer = nullptr;
    Step step;
  };

  bool is_aligned(const Io& io) const { return (io.offset | io.length) % block_size_ == 0; }
  std::optional<int> result_without_storage(Io& io) const;
  void start(Job& job);
  void take_step(Job& job);
  void submit_step(Job& job, IoKind kind, std::uint64_t begin, std::uint64_t end);
  void on_step_done(Job& job);
  void finish(Job& job, int error);

  EventLoop& loop_;
  std::uint32_t sector_size_, block_size_;
  RangeLock& lock_;
  Completer completer_;
  Pool<Job> jobs_;
  Pool<Region> buffers_;
  List<Job::Step> awaiting_buffers_;
  std::shared_ptr<Disk> view_;
};

}  // namespace farblk
