// The writes of a mapping that were answered but not flushed, so that they can be sent again if the
// server loses its cache. A "write" is any request that modifies. Shared by all queues.
//
// Keeping one only appends to a ring. Which bytes are still the newest is worked out when a replay
// begins, so a replay sends each byte once, needs no order and can be repeated.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "block/disk.h"
#include "block/filters/range_lock.h"
#include "core/elastic_memory.h"

namespace farblk {

class ReplayLog {
 public:
  enum class Mode : std::uint8_t {
    off,
    keeping,
    needless,  // An answered write is durable.
  };
  // What a flush covers: all that was answered before it was sent.
  struct FlushMark {
    std::uint64_t entries = 0, gaps = 0;
  };

  // `on_half_full` is called on any queue's thread, and then not again before a flush succeeds.
  ReplayLog(std::size_t memory, bool lacks_earlier_writes, std::function<void()> on_half_full);

  std::size_t capacity() const { return capacity_; }
  Mode mode() const { return mode_; }
  void set_mode(Mode mode);
  bool is_complete() const;           // Whether it has every answered write that is not flushed.
  bool has_unflushed_writes() const;  // Kept or not.
  TimePoint filling_since() const;    // When it was last empty.

  // Changes when an answer may have lost its meaning: with each replay, and with the mode.
  std::uint64_t era() const { return era_; }
  RangeLock& ranges() { return ranges_; }
  // For a write that has succeeded, and was sent in that era. If that is over, parts of the write
  // may be lost: then this returns false, and the write must be sent again.
  [[nodiscard]] bool keep(const Io& write, std::uint64_t era);
  // For the mapping's WriteLedger, which sees every flush.
  FlushMark before_flush();
  void after_flush(FlushMark mark);  // Only if it has succeeded.
  void shrink();  // Gives back the memory that it has not needed since the last call.

  // These two belong to one thread, and no other write may be sent until the replay has ended.
  [[nodiscard]] bool begin_replay();  // False if the log is not complete.
  // Makes `io` the next request of the replay, with its data in `buffer`. False after the last.
  bool next_to_replay(Io& io, Bytes buffer);

 private:
  struct Entry {
    enum class State : std::uint8_t { being_copied, kept, dropped };
    std::uint64_t end() const { return offset + length; }

    std::uint64_t offset, length;
    std::uint64_t position;  // Of its data. It counts on past the end of the ring.
    IoKind kind;
    bool no_hole;
    bool is_durable;  // It is not replayed, but hides the older entries beneath it.
    State state;
  };

  Entry& entry(std::uint64_t number) const { return entries_[number % entries_.size()]; }
  std::uint64_t bytes_from(std::uint64_t number) const;
  void drop_flushed();
  Entry* append(const Io& write, bool is_durable);
  void give_up_keeping();
  std::pair<Bytes, Bytes> ring_at(std::uint64_t position, std::size_t length) const;

  const std::size_t capacity_;
  const std::function<void()> on_half_full_;
  std::optional<Region> data_, index_;
  std::optional<ElasticMemory> resident_data_;
  std::span<Entry> entries_;
  RangeLock ranges_;
  std::atomic<Mode> mode_ = Mode::off;
  std::atomic<std::uint64_t> era_ = 0;

  mutable std::mutex mutex_;
  // Entries are numbered in the order of their answers. Those from `first_` on take up room, and
  // those from `first_unflushed_` on count.
  std::uint64_t first_ = 0, first_unflushed_ = 0, next_ = 0;
  std::uint64_t first_only_hiding_ = 0;  // From this one on, all are durable.
  std::uint64_t next_position_ = 0;
  TimePoint filling_since_;
  std::uint64_t gaps_ = 0, flushed_gaps_ = 0;  // Writes that were not kept.
  bool awaits_flush_ = false;                  // After a gap, copies are of no use before one.
  bool has_reported_half_full_ = false;

  // A replay sweeps over the disk from its start.
  std::vector<std::uint64_t> ahead_;    // The entries that it has not reached, the nearest last.
  std::vector<std::uint64_t> beneath_;  // Those that it has reached, as a heap: the newest on top.
  std::uint64_t sweep_ = 0;
};

}  // namespace farblk
