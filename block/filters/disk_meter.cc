#include "block/filters/disk_meter.h"

#include <algorithm>
#include <bit>
#include <numeric>

namespace farblk {
namespace {

// One thread writes a counter, so it needs no locked instruction.
void count_up(std::atomic<std::uint64_t>& counter, std::uint64_t amount) {
  counter.store(counter.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

template <class Kinds, class Combine>
void combine_counters(DiskStats& stats, const Kinds& kinds, Combine combine) {
  for (std::size_t kind = 0; kind < kinds.size(); ++kind) {
    auto& total = stats.kinds[kind];
    total.bytes = combine(total.bytes, kinds[kind].bytes);
    total.errors = combine(total.errors, kinds[kind].errors);
    total.nanoseconds = combine(total.nanoseconds, kinds[kind].nanoseconds);
    std::ranges::transform(total.latencies, kinds[kind].latencies, total.latencies.begin(),
                           combine);
  }
}

}  // namespace

std::uint64_t request_count(const KindCounters<std::uint64_t>& counters) {
  return std::reduce(counters.latencies.begin(), counters.latencies.end());
}

std::vector<std::pair<std::string, std::string>> attributes_of(const DiskStats& stats) {
  std::vector<std::pair<std::string, std::string>> attributes;
  std::uint64_t errors = 0;
  for (std::size_t kind = 0; kind < kIoKindNames.size(); ++kind) {
    const auto& counters = stats.kinds[kind];
    const std::string name(kIoKindNames[kind]);
    std::string histogram;
    for (const std::uint64_t count : counters.latencies) {
      histogram.append(histogram.empty() ? "" : " ").append(std::to_string(count));
    }
    attributes.emplace_back(name + "_requests", std::to_string(request_count(counters)));
    attributes.emplace_back(name + "_bytes", std::to_string(counters.bytes));
    attributes.emplace_back(name + "_time_ns", std::to_string(counters.nanoseconds));
    attributes.emplace_back(name + "_latency", histogram);
    errors += counters.errors;
  }
  attributes.emplace_back("errors", std::to_string(errors));
  attributes.emplace_back("in_flight", std::to_string(stats.in_flight));
  return attributes;
}

DiskStats DiskMeter::since_start() const {
  const std::lock_guard lock(mutex_);
  DiskStats stats = closed_views_;
  for (const MeteredDisk* view : views_) view->add_to(stats);
  return stats;
}

DiskStats DiskMeter::since_reset() const {
  DiskStats stats = since_start();
  const std::lock_guard lock(mutex_);
  combine_counters(stats, at_reset_.kinds, std::minus<std::uint64_t>());
  return stats;
}

void DiskMeter::reset() {
  const DiskStats now = since_start();
  const std::lock_guard lock(mutex_);
  at_reset_ = now;
}

void DiskMeter::count_failure(IoKind kind) {
  const std::lock_guard lock(mutex_);
  auto& counters = closed_views_.kinds[static_cast<std::size_t>(kind)];
  ++counters.errors;
  ++counters.latencies.back();
}

std::size_t DiskMeter::view_count() const {
  const std::lock_guard lock(mutex_);
  return views_.size();
}

MeteredDisk::MeteredDisk(EventLoop& loop, std::shared_ptr<Disk> disk,
                         std::shared_ptr<DiskMeter> meter)
    : loop_(loop), meter_(std::move(meter)), disk_(std::move(disk)) {
  const std::lock_guard lock(meter_->mutex_);
  meter_->views_.push_back(this);
}

MeteredDisk::~MeteredDisk() {
  const std::lock_guard lock(meter_->mutex_);
  add_to(meter_->closed_views_);
  std::erase(meter_->views_, this);
}

void MeteredDisk::add_to(DiskStats& stats) const {
  combine_counters(stats, kinds_, std::plus<std::uint64_t>());
  stats.in_flight += in_flight_;
}

void MeteredDisk::submit(Io& io) {
  Timed& timed = requests_.take();
  timed.stand_in_for<Timed>(io, *this);
  timed.start = loop_.now();
  in_flight_.store(requests_.in_use(), std::memory_order_relaxed);
  disk_->submit(timed);
}

void MeteredDisk::count(const Timed& timed) {
  const auto nanoseconds = static_cast<std::uint64_t>((loop_.now() - timed.start).count());
  const std::size_t bucket = std::bit_width(nanoseconds / 1000);
  auto& counters = kinds_[static_cast<std::size_t>(timed.kind)];
  count_up(counters.latencies[std::min(bucket, kLatencyBuckets - 1)], 1);
  count_up(counters.nanoseconds, nanoseconds);
  timed.error == 0 ? count_up(counters.bytes, timed.length) : count_up(counters.errors, 1);
}

void MeteredDisk::on_done(Timed& timed) {
  Io& io = *timed.original;
  if (timed.error != kNoRoom) count(timed);
  requests_.give_back(timed);
  in_flight_.store(requests_.in_use(), std::memory_order_relaxed);
  io.finish(timed.error);
}

}  // namespace farblk
