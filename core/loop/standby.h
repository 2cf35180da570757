// Lets a loop's thread call a disk itself. That is far cheaper than handing the call to another
// thread, but the call may not return. So a second thread stands by, and takes the loop over then.
#pragma once

#include <atomic>
#include <string>
#include <thread>

#include "core/loop/alarm.h"

namespace farblk {

// Shared with its threads, since one that was left in a call may outlive the loop.
class Standby : public std::enable_shared_from_this<Standby> {
 public:
  // A call holds up its loop for between half of this and all of it. The alarm has to be put off
  // twice in that time, so a shorter one costs a lightly loaded loop more.
  static constexpr std::chrono::milliseconds kPatience{10};

  // The thread that takes over passes itself to `run_loop`, and ends when that returns.
  Standby(std::string thread_name, std::function<void(std::thread)> run_loop)
      : thread_name_(std::move(thread_name)), run_loop_(std::move(run_loop)) {}

  // For the loop's thread, like the next. It says no while no thread can be started, and while one
  // call after another gets stuck, as on a frozen filesystem with many disks.
  bool can_cover(TimePoint now);

  // Runs `call`, and says whether this thread still runs the loop. From the start of `call` until
  // a yes, it must touch nothing that belongs to the loop.
  template <class Call>
  [[nodiscard]] bool cover(TimePoint now, const Call& call) {
    std::uint64_t number = ++calls_;
    // In this order, and stand_by() in the other: so it sees the call, or we see its alarm is over.
    current_call_ = number;
    if (alarm_at_.load() < now + kPatience / 2) put_off_alarm(now);
    call();
    if (current_call_.compare_exchange_strong(number, kNoCall)) return true;
    --left_behind_;
    return false;
  }

  void dismiss();  // Once the loop has stopped.

 private:
  static constexpr std::uint64_t kNoCall = 0;

  void put_off_alarm(TimePoint now);
  void stand_by();

  const std::string thread_name_;
  const std::function<void(std::thread)> run_loop_;
  Alarm alarm_;
  std::atomic<TimePoint> alarm_at_ = TimePoint();
  std::atomic<std::uint64_t> current_call_ = kNoCall;  // Whoever clears it has the loop.
  std::atomic<int> left_behind_ = 0;                   // Threads that are still in their call.
  std::atomic<bool> is_dismissed_ = false;

  // These belong to the loop.
  std::thread thread_;
  std::uint64_t calls_ = 0;
  TimePoint wary_until_, next_start_;
};

}  // namespace farblk
