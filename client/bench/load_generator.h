// Keeps a disk's queue full and times every request. It allocates nothing while it runs.
#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "block/disk.h"
#include "client/bench/histogram.h"
#include "core/loop/event_loop.h"

namespace farblk::cli {

struct Load {
  bool writes = false;
  bool random = true;
  std::uint32_t block_size = 4096;
  std::uint32_t depth = 32;
  std::uint64_t flush_every = 0;  // Writes. Such a write's latency includes its flush.

  std::size_t memory_size() const;
};

// Shared by all generators of a run.
struct Tally {
  Histogram latency;  // Of each request that succeeded, in nanoseconds.
  std::uint64_t flushes = 0;
  std::uint64_t in_flight = 0;
  bool stopping = false;  // Set it to end the run, which is over when nothing is in flight.
  int error = 0;          // The first, which also ends the run.
  TimePoint last_completion;
};

class LoadGenerator {
 public:
  // The disk must hold at least one block. Destroy the generator only when nothing is in flight,
  // or the disk is gone.
  LoadGenerator(Disk& disk, const Load& load, Tally& tally, std::uint64_t seed);

  void start();

 private:
  struct Request : Io {
    LoadGenerator* owner = nullptr;
    TimePoint started;
  };

  std::uint64_t next_random();
  void issue(Request& request, TimePoint now);
  void on_done(Request& request);

  Disk& disk_;
  Load load_;
  Tally& tally_;
  std::uint64_t random_state_;
  std::uint64_t blocks_, next_block_ = 0, unflushed_ = 0;
  std::optional<Region> own_memory_;
  std::deque<Request> requests_;
};

}  // namespace farblk::cli
