#pragma once

#include "block/completer.h"
#include "core/pool.h"
#include "storage/local/local_storage.h"
#include "storage/local/ring_lane.h"
#include "storage/local/write_lane.h"

namespace farblk {

// What all views of one volume on one loop share.
struct LoopLanes {
  LoopLanes(UringLoop& loop, LocalStorage& storage)
      : ring(loop, storage.file()),
        writes(loop, storage.blocking_file()),
        cache(loop, storage.file(), storage.cache_method()),
        mapping(loop, storage.mapper()) {}

  RingLane ring;
  WriteLane writes;
  PageCache cache;
  FileMapping mapping;
  std::uint64_t erasures_seen = 0;
  TimePoint size_checked_at;
  std::size_t uncached_reads = 0;  // In flight.
};

// One loop's view of a file or block device. The loop itself touches only memory: tmpfs, and pages
// that are cached. All else goes to threads that serve this volume alone.
class LocalDisk final : public Disk {
 public:
  LocalDisk(UringLoop& loop, LocalStorage& storage, std::shared_ptr<LoopLanes> lanes);

  Geometry geometry() const override { return storage_.geometry(); }
  void submit(Io& io) override;

 private:
  struct Job final : FileJob {
    explicit Job(LocalDisk& owner) : disk(owner) { loop = &owner.loop_; }
    void run() override;
    void finish() override;

    LocalDisk& disk;
    bool is_in_ring = false, is_uncached_read = false;
  };

  Job& job_for(Io& io);
  Job& ring_job_for(Io& io);
  void send_to_ring_lane(Job& job, bool is_uncached_read);
  void on_memory_read(Job& job);
  void submit_in_memory(Io& io);
  bool lend_pages(Io& read);
  void submit_cached_read(Io& io);
  bool should_hand_off(const Io& read);
  bool is_past_the_end(const Io& io);

  UringLoop& loop_;
  LocalStorage& storage_;
  bool handed_off_last_ = false;
  std::uint64_t last_read_end_ = 0;
  Completer completer_;
  Pool<Job> jobs_;
  FileRing memory_ring_;
  std::shared_ptr<LoopLanes> lanes_;
};

}  // namespace farblk
