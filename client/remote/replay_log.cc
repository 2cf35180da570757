#include "client/remote/replay_log.h"

#include <algorithm>

namespace farblk {
namespace {

constexpr std::size_t kBytesPerEntry = 2048;  // So writes of this size fill data and index alike.

}  // namespace

ReplayLog::ReplayLog(std::size_t memory, bool lacks_earlier_writes,
                     std::function<void()> on_half_full)
    : capacity_(memory),
      on_half_full_(std::move(on_half_full)),
      gaps_(lacks_earlier_writes ? 1 : 0) {
  if (memory == 0) return;
  const std::size_t count = memory / kBytesPerEntry + 1;
  data_.emplace(memory);
  index_.emplace(count * sizeof(Entry));
  resident_data_.emplace(data_->bytes());
  make_resident(index_->bytes());
  entries_ = {reinterpret_cast<Entry*>(index_->bytes().data()), count};
  ahead_.reserve(count);
  beneath_.reserve(count);
}

void ReplayLog::set_mode(Mode mode) {
  if (mode == Mode::keeping && capacity_ == 0) mode = Mode::off;
  const std::lock_guard lock(mutex_);
  // In this order, since a writer reads the era first and the mode second.
  if (mode_.exchange(mode) != mode) ++era_;
}

bool ReplayLog::is_complete() const {
  const std::lock_guard lock(mutex_);
  return gaps_ == flushed_gaps_;
}

bool ReplayLog::has_unflushed_writes() const {
  const std::lock_guard lock(mutex_);
  return first_unflushed_ != next_ || gaps_ != flushed_gaps_;
}

TimePoint ReplayLog::filling_since() const {
  const std::lock_guard lock(mutex_);
  return filling_since_;
}

std::uint64_t ReplayLog::bytes_from(std::uint64_t number) const {
  return number == next_ ? 0 : next_position_ - entry(number).position;
}

std::pair<Bytes, Bytes> ReplayLog::ring_at(std::uint64_t position, std::size_t length) const {
  const Bytes ring = data_->bytes();
  const std::size_t start = position % capacity_;
  const std::size_t before_end = std::min(length, capacity_ - start);
  return {ring.subspan(start, before_end), ring.first(length - before_end)};
}

void ReplayLog::drop_flushed() {
  while (first_ < first_unflushed_ && entry(first_).state != Entry::State::being_copied) ++first_;
}

void ReplayLog::shrink() {
  if (!resident_data_) return;
  const std::lock_guard lock(mutex_);
  drop_flushed();
  resident_data_->shrink(first_ == next_ ? 0 : std::min(next_position_, capacity_));
}

// Null if there is no room.
ReplayLog::Entry* ReplayLog::append(const Io& write, bool is_durable) {
  drop_flushed();
  if (first_ == next_) {
    next_position_ = 0;  // A light load then stays within a few warm pages.
    filling_since_ = write.admitted.value_or(TimePoint());
  }
  const std::uint64_t size = write.kind == IoKind::write && !is_durable ? write.length : 0;
  if (next_ - first_ == entries_.size() || size > capacity_ - bytes_from(first_)) return nullptr;
  Entry& added = entry(next_++);
  if (!is_durable) first_only_hiding_ = next_;
  added = {.offset = write.offset,
           .length = write.length,
           .position = std::exchange(next_position_, next_position_ + size),
           .kind = write.kind,
           .no_hole = write.no_hole,
           .is_durable = is_durable,
           .state = size != 0 ? Entry::State::being_copied : Entry::State::kept};
  return &added;
}

void ReplayLog::give_up_keeping() {
  ++gaps_;
  awaits_flush_ = true;
  first_unflushed_ = next_;
}

bool ReplayLog::keep(const Io& write, std::uint64_t era) {
  std::unique_lock lock(mutex_);
  if (era != era_) return false;
  const bool is_durable = write.fua || mode_ == Mode::needless;
  if (is_durable && first_unflushed_ == next_) return true;
  Entry* added = mode_ == Mode::off || awaits_flush_ ? nullptr : append(write, is_durable);
  if (added == nullptr) {
    give_up_keeping();
    return true;
  }
  if (added->state == Entry::State::being_copied) {
    lock.unlock();  // The other queues need not wait for the copy.
    const bool has_memory =
        resident_data_->reach(std::min(added->position + write.length, capacity_));
    if (has_memory) {
      const auto [front, back] = ring_at(added->position, write.length);
      std::copy_n(write.data, front.size(), front.data());
      std::copy_n(write.data + front.size(), back.size(), back.data());
    }
    lock.lock();
    added->state = has_memory && era == era_ ? Entry::State::kept : Entry::State::dropped;
    if (era != era_) return false;
    if (!has_memory) give_up_keeping();
  }
  const bool is_half_full = bytes_from(first_unflushed_) > capacity_ / 2 ||
                            next_ - first_unflushed_ > entries_.size() / 2;
  if (is_half_full && !std::exchange(has_reported_half_full_, true)) {
    lock.unlock();
    on_half_full_();
  }
  return true;
}

ReplayLog::FlushMark ReplayLog::before_flush() {
  const std::lock_guard lock(mutex_);
  awaits_flush_ = false;
  return {.entries = next_, .gaps = gaps_};
}

void ReplayLog::after_flush(FlushMark mark) {
  const std::lock_guard lock(mutex_);
  first_unflushed_ = std::max(first_unflushed_, mark.entries);
  if (first_unflushed_ >= first_only_hiding_) first_unflushed_ = next_;
  flushed_gaps_ = std::max(flushed_gaps_, mark.gaps);
  has_reported_half_full_ = false;
}

bool ReplayLog::begin_replay() {
  const std::lock_guard lock(mutex_);
  ++era_;
  ahead_.clear();
  beneath_.clear();
  sweep_ = 0;
  if (gaps_ != flushed_gaps_) return false;
  for (std::uint64_t number = first_unflushed_; number < next_; ++number) {
    if (entry(number).state == Entry::State::kept) ahead_.push_back(number);
  }
  std::ranges::sort(ahead_, std::greater(),
                    [this](std::uint64_t number) { return entry(number).offset; });
  return true;
}

// It needs no lock: nothing is appended meanwhile, so the entries and their data stay as they are.
bool ReplayLog::next_to_replay(Io& io, Bytes buffer) {
  while (true) {
    while (!ahead_.empty() && entry(ahead_.back()).offset <= sweep_) {
      beneath_.push_back(ahead_.back());
      std::ranges::push_heap(beneath_);
      ahead_.pop_back();
    }
    while (!beneath_.empty() && entry(beneath_.front()).end() <= sweep_) {
      std::ranges::pop_heap(beneath_);
      beneath_.pop_back();
    }
    if (beneath_.empty() && ahead_.empty()) return false;
    const std::uint64_t next_start = ahead_.empty() ? UINT64_MAX : entry(ahead_.back()).offset;
    if (beneath_.empty()) {
      sweep_ = next_start;
      continue;
    }
    const Entry& newest = entry(beneath_.front());
    const std::uint64_t start = std::exchange(sweep_, std::min(newest.end(), next_start));
    if (newest.is_durable) continue;
    if (newest.kind == IoKind::write) {
      sweep_ = std::min(sweep_, start + buffer.size());
      const auto [front, back] = ring_at(newest.position + (start - newest.offset), sweep_ - start);
      std::ranges::copy(back, std::ranges::copy(front, buffer.begin()).out);
    }
    io.kind = newest.kind;
    io.no_hole = newest.no_hole;
    io.offset = start;
    io.length = sweep_ - start;
    io.data = buffer.data();
    return true;
  }
}

}  // namespace farblk
