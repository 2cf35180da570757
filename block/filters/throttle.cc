#include "block/filters/throttle.h"

#include <algorithm>

namespace farblk {
namespace {

constexpr Duration kLongestSleep = std::chrono::milliseconds(100);  // To notice new limits.
constexpr Duration kMemoryOfWait = std::chrono::milliseconds(1500);

Duration cost_of(std::uint64_t amount, std::uint64_t per_second) {
  return per_second == 0 ? Duration() : Duration(amount * std::nano::den / per_second);
}

}  // namespace

void Throttle::set(const RateLimits& limits) {
  const std::lock_guard lock(mutex_);
  if (std::exchange(limits_, limits) == limits) return;
  requests_paid_at_ = bytes_paid_at_ = {};
  ++changes_;
  is_on_ = limits.requests_per_second != 0 || limits.bytes_per_second != 0;
}

TimePoint Throttle::reserve(const Io& io, TimePoint arrival) {
  const std::lock_guard lock(mutex_);
  const TimePoint start = std::max({arrival, requests_paid_at_, bytes_paid_at_});
  const auto charge = [earliest = start - limits_.burst](TimePoint& paid_at, Duration cost) {
    paid_at = std::max(paid_at, earliest) + cost;
  };
  charge(requests_paid_at_, cost_of(1, limits_.requests_per_second));
  charge(bytes_paid_at_, cost_of(moves_data(io.kind) ? io.length : 0, limits_.bytes_per_second));
  return start;
}

void Throttle::refund(const Io& io, std::uint64_t changes) {
  const std::lock_guard lock(mutex_);
  if (changes != changes_) return;
  requests_paid_at_ -= cost_of(1, limits_.requests_per_second);
  bytes_paid_at_ -= cost_of(moves_data(io.kind) ? io.length : 0, limits_.bytes_per_second);
}

ThrottledDisk::ThrottledDisk(EventLoop& loop, std::shared_ptr<Disk> disk,
                             std::shared_ptr<Throttle> throttle)
    : loop_(loop),
      throttle_(std::move(throttle)),
      next_start_(loop, [this] { start_due_requests(); }),
      completer_(loop),
      disk_(std::move(disk)) {}

void ThrottledDisk::submit(Io& io) {
  if (exempt_bytes_ != 0) {
    exempt_bytes_ -= io.kind == IoKind::flush ? exempt_bytes_ : std::min(exempt_bytes_, io.length);
    return disk_->submit(io);
  }
  const bool is_first = line_.empty();
  if (is_first && !throttle_->is_on_.load(std::memory_order_relaxed)) return disk_->submit(io);
  Waiting& waiting = places_.take();
  waiting.io = &io;
  waiting.arrival = loop_.now();
  line_.push_back(waiting);
  if (is_first) start_due_requests();
}

void ThrottledDisk::start_due_requests() {
  // Reserving for the recent past lets a worker that woke up late catch up.
  const TimePoint recently = loop_.now() - RateLimits::kDefaultBurst;
  while (!line_.empty()) {
    Waiting& first = line_.front();
    if (const std::uint64_t changes = throttle_->changes_;
        !reservation_ || reservation_->changes != changes) {
      reservation_ = {throttle_->reserve(*first.io, std::max(first.arrival, recently)), changes};
    }
    if (const Duration wait = reservation_->start - loop_.now(); wait > Duration()) {
      throttle_->biting_until_ = loop_.now() + kMemoryOfWait;
      return next_start_.start(std::min(wait, kLongestSleep));
    }
    disk_->submit(leave_line(first));
  }
}

Io& ThrottledDisk::leave_line(Waiting& waiting) {
  if (&waiting == &line_.front()) reservation_.reset();
  if (const Duration delay = loop_.now() - waiting.arrival; delay > Duration()) {
    ++throttle_->delayed_requests_;
    throttle_->total_delay_ += delay.count();
    throttle_->last_delay_ = delay.count();
  }
  waiting.unlink();
  places_.give_back(waiting);
  return *waiting.io;
}

void ThrottledDisk::start_delayed_writes() {
  line_.for_each([this](Waiting& waiting) {
    if (!modifies(waiting.io->kind)) return;
    if (&waiting != &line_.front() || !reservation_) throttle_->reserve(*waiting.io, loop_.now());
    disk_->submit(leave_line(waiting));
  });
}

void ThrottledDisk::fail_delayed(int error, const IoTest& is_meant) {
  line_.for_each([&](Waiting& waiting) {
    if (!is_meant(*waiting.io)) return;
    // Or a request that is sent again and again would push its own start ever further off.
    if (&waiting == &line_.front() && reservation_)
      throttle_->refund(*waiting.io, reservation_->changes);
    completer_.finish_later(leave_line(waiting), error);
  });
}

bool ThrottledDisk::is_delaying(const Io& io) {
  bool is_found = false;
  line_.for_each([&](const Waiting& waiting) { is_found = is_found || waiting.io == &io; });
  return is_found;
}

}  // namespace farblk
