// Limits the rate of an export's requests, over all its views and threads together.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "block/completer.h"
#include "core/pool.h"

namespace farblk {

struct RateLimits {
  // Enough to make up for a client or a worker that was briefly without a CPU.
  static constexpr std::chrono::milliseconds kDefaultBurst{20};

  std::uint64_t requests_per_second = 0, bytes_per_second = 0;  // 0 for no limit.
  // How much unused time may be saved up, and then spent at full speed.
  std::chrono::milliseconds burst = kDefaultBurst;

  bool operator==(const RateLimits&) const = default;
};

// Any thread. It hands out start times: a request may start once those before it are paid for.
class Throttle {
 public:
  void set(const RateLimits& limits);

  std::uint64_t delayed_requests() const { return delayed_requests_; }
  // Whether a request has had to wait in the last second or so, and the wait of the last that did.
  bool is_biting(TimePoint now) const { return now < biting_until_.load(); }
  Duration last_delay() const { return Duration(last_delay_); }
  Duration total_delay() const { return Duration(total_delay_); }

 private:
  friend class ThrottledDisk;
  TimePoint reserve(const Io& io, TimePoint arrival);
  void refund(const Io& io, std::uint64_t changes);

  std::atomic<bool> is_on_ = false;
  std::atomic<std::uint64_t> changes_ = 0;  // A change makes all reservations void.
  std::atomic<std::uint64_t> delayed_requests_ = 0;
  std::atomic<Duration::rep> total_delay_ = 0, last_delay_ = 0;
  std::atomic<TimePoint> biting_until_ = TimePoint();
  std::mutex mutex_;
  RateLimits limits_;
  TimePoint requests_paid_at_, bytes_paid_at_;
};

// Requests start in order. Only the first in line has a reservation, so views take turns however
// deep their queues are. Without limits, a request pays one atomic load.
class ThrottledDisk final : public Disk {
 public:
  ThrottledDisk(EventLoop& loop, std::shared_ptr<Disk> disk, std::shared_ptr<Throttle> throttle);

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }
  void submit(Io& io) override;

  // Writes that the server has lost were paid for once. So all up to and with the next flush is
  // free, but no more than the disk's size: a replay sends each byte once.
  void exempt_replay() { exempt_bytes_ = geometry().size + 1; }
  // For when someone waits for the writes to end. Later requests make up for them.
  void start_delayed_writes();
  void fail_delayed(int error, const IoTest& is_meant);
  bool is_delaying_any() const { return !line_.empty(); }
  bool is_delaying(const Io& io);

 private:
  struct Waiting : ListNode {
    Io* io = nullptr;
    TimePoint arrival;
  };
  struct Reservation {
    TimePoint start;
    std::uint64_t changes = 0;
  };

  void start_due_requests();
  Io& leave_line(Waiting& waiting);

  EventLoop& loop_;
  std::shared_ptr<Throttle> throttle_;
  Pool<Waiting> places_;
  List<Waiting> line_;
  std::uint64_t exempt_bytes_ = 0;
  std::optional<Reservation> reservation_;
  Timer next_start_;
  Completer completer_;
  std::shared_ptr<Disk> disk_;
};

}  // namespace farblk
