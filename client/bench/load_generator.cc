#include "client/bench/load_generator.h"

#include <cstring>
#include <utility>

#include "core/check.h"

namespace farblk::cli {

std::size_t Load::memory_size() const {
  return (block_size + kPageSize - 1) / kPageSize * kPageSize * depth;
}

LoadGenerator::LoadGenerator(Disk& disk, const Load& load, Tally& tally, std::uint64_t seed)
    : disk_(disk),
      load_(load),
      tally_(tally),
      random_state_(seed),
      blocks_(disk.geometry().size / load.block_size),
      requests_(load.depth) {
  const std::size_t size = load.memory_size();
  const Bytes memory =
      disk.arena() != nullptr ? disk.arena()->allocate(size) : own_memory_.emplace(size).bytes();
  FARBLK_CHECK(memory.size() >= size && blocks_ > 0);
  // Storage that compresses must gain nothing, and no page may be touched first while timed.
  for (std::size_t at = 0; at < size; at += sizeof(std::uint64_t)) {
    const std::uint64_t noise = next_random();
    std::memcpy(&memory[at], &noise, sizeof noise);
  }
  std::byte* next = memory.data();
  for (Request& request : requests_) {
    request.owner = this;
    request.data = std::exchange(next, next + size / load.depth);
    request.done = [](Io& io) {
      auto& finished = static_cast<Request&>(io);
      finished.owner->on_done(finished);
    };
  }
}

// SplitMix64: a few instructions, and any seed is good.
std::uint64_t LoadGenerator::next_random() {
  std::uint64_t bits = random_state_ += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

void LoadGenerator::start() {
  tally_.in_flight += requests_.size();
  for (Request& request : requests_) issue(request, std::chrono::steady_clock::now());
}

void LoadGenerator::issue(Request& request, TimePoint now) {
  request.kind = load_.writes ? IoKind::write : IoKind::read;
  request.offset = (load_.random ? next_random() : next_block_++) % blocks_ * load_.block_size;
  request.length = load_.block_size;
  request.started = now;
  disk_.submit(request);
}

void LoadGenerator::on_done(Request& request) {
  if (request.error != 0) {
    if (tally_.error == 0) tally_.error = request.error;
    tally_.stopping = true;
    --tally_.in_flight;
    return;
  }
  if (request.kind == IoKind::write && ++unflushed_ == load_.flush_every) {
    unflushed_ = 0;
    ++tally_.flushes;
    request.kind = IoKind::flush;
    request.offset = request.length = 0;
    disk_.submit(request);
    return;
  }
  const TimePoint now = tally_.last_completion = std::chrono::steady_clock::now();
  tally_.latency.add(Duration(now - request.started).count());
  if (tally_.stopping) {
    --tally_.in_flight;
  } else {
    issue(request, now);
  }
}

}  // namespace farblk::cli
