// Counts a disk's requests. Each view has counters of its own, so the I/O path shares nothing.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/pool.h"

namespace farblk {

// Bucket N holds latencies below 2^N microseconds, and the last one all the rest.
inline constexpr std::size_t kLatencyBuckets = 25;

template <class Count>
struct KindCounters {
  Count bytes{}, errors{}, nanoseconds{};
  std::array<Count, kLatencyBuckets> latencies{};
};

struct DiskStats {
  std::array<KindCounters<std::uint64_t>, kIoKindNames.size()> kinds;
  std::uint64_t in_flight = 0;

  const KindCounters<std::uint64_t>& of(IoKind kind) const {
    return kinds[static_cast<std::size_t>(kind)];
  }
};

std::uint64_t request_count(const KindCounters<std::uint64_t>& counters);
// Names and values, as both programs publish them. See farblk-tree(7).
std::vector<std::pair<std::string, std::string>> attributes_of(const DiskStats& stats);

class MeteredDisk;

// Any thread.
class DiskMeter {
 public:
  DiskStats since_start() const;
  DiskStats since_reset() const;
  void reset();
  // An attempt that finds no room is not counted, since it is repeated. This counts the last.
  void count_failure(IoKind kind);
  std::size_t view_count() const;

 private:
  friend class MeteredDisk;

  mutable std::mutex mutex_;
  std::vector<const MeteredDisk*> views_;
  DiskStats closed_views_, at_reset_;
};

// Times are those of the loop's turns, which costs no reading of the clock.
class MeteredDisk final : public Disk {
 public:
  MeteredDisk(EventLoop& loop, std::shared_ptr<Disk> disk, std::shared_ptr<DiskMeter> meter);
  ~MeteredDisk() override;

  Geometry geometry() const override { return disk_->geometry(); }
  void submit(Io& io) override;
  Arena* arena() override { return disk_->arena(); }
  std::string_view holdup(TimePoint since) const override { return disk_->holdup(since); }

 private:
  friend class DiskMeter;
  friend Relay<MeteredDisk>;
  struct Timed : Relay<MeteredDisk> {
    TimePoint start;
  };

  void count(const Timed& timed);
  void on_done(Timed& timed);
  void add_to(DiskStats& stats) const;

  EventLoop& loop_;
  std::shared_ptr<DiskMeter> meter_;
  Pool<Timed> requests_;
  std::shared_ptr<Disk> disk_;
  std::atomic<std::uint64_t> in_flight_ = 0;
  std::array<KindCounters<std::atomic<std::uint64_t>>, kIoKindNames.size()> kinds_;
};

}  // namespace farblk
