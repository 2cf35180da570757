#pragma once

#include "block/completer.h"
#include "core/pool.h"
#include "storage/local/call_lane.h"
#include "storage/local/local_storage.h"
#include "storage/local/page_cache.h"
#include "storage/local/ring_lane.h"

namespace farblk {

// What all views of one volume on one loop share. Each lane can get stuck without the others.
struct LoopLanes {
  LoopLanes(SystemLoop& home, LocalStorage& storage);

  // Whether nobody would notice if the loop waited for the device: lately it has served only this
  // volume, and only one request at a time.
  bool is_lonely() const { return loop.serves_one_disk() && loop.now() >= crowded_until; }
  bool is_quick_enough(const Pace& pace) const {
    return is_lonely() ? !pace.gets_stuck(loop.now()) : !pace.is_slow(loop.now());
  }

  SystemLoop& loop;
  CallLane cached_reads, writes;
  CallLane waits;  // For the device: syncs, and lone reads that miss the cache.
  RingLane ring;
  PageCache cache;
  FileMapping mapping;
  std::uint64_t erasures_seen = 0;
  TimePoint size_checked_at, crowded_until;
  std::size_t open_jobs = 0;
  std::uint64_t unsynced_bytes = 0;  // Written through this loop.
  bool has_much_to_sync = false;
};

// One loop's view of a file or block device. It chooses the lane for each request.
class LocalDisk final : public Disk {
 public:
  LocalDisk(SystemLoop& loop, LocalStorage& storage, std::shared_ptr<LoopLanes> lanes);

  Geometry geometry() const override { return storage_.geometry(); }
  void submit(Io& io) override;

 private:
  struct Job final : FileJob {
    explicit Job(LocalDisk& owner) : disk(owner) { loop = &owner.loop_; }
    void run() override { disk.storage_.slow_lane().serve(*this); }
    void finish() override { disk.on_ended(*this); }

    LocalDisk& disk;
    // What it tries next if its lane ends it with EAGAIN.
    enum class Fallback : std::uint8_t { none, device, slow_lane } fallback{};
  };

  Job& job_for(Io& io);
  void read(Job& job);
  void read_from_device(Job& job);
  void write(Job& job);
  void sync(Job& job);
  void send_to_ring(Job& job);
  void on_ended(Job& job);
  bool lend_pages(Io& read);
  bool is_past_the_end(const Io& io);

  SystemLoop& loop_;
  LocalStorage& storage_;
  Completer completer_;
  Pool<Job> jobs_;
  std::shared_ptr<LoopLanes> lanes_;
};

}  // namespace farblk
