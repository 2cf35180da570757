#include "core/loop/standby.h"

#include "core/log.h"
#include "core/thread.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kPauseAfterTrouble{1};

}  // namespace

bool Standby::can_cover(TimePoint now) {
  if (now < wary_until_ && left_behind_ > 1) return false;
  if (thread_.joinable()) return true;
  if (now < next_start_) return false;
  try {
    thread_ = start_thread("farblk-standby", [self = shared_from_this()] { self->stand_by(); });
  } catch (const Error& error) {
    log::warning("disks are served more slowly: {}", error.what());
    next_start_ = now + kPauseAfterTrouble;
  }
  return thread_.joinable();
}

void Standby::put_off_alarm(TimePoint now) {
  alarm_at_ = now + kPatience;
  alarm_.set(now + kPatience);
}

void Standby::stand_by() {
  for (;;) {
    alarm_.wait();
    if (is_dismissed_) return;
    const TimePoint now = std::chrono::steady_clock::now();
    TimePoint due = alarm_at_;
    if (now < due) alarm_.set(due);
    if (now < due || !alarm_at_.compare_exchange_strong(due, TimePoint())) continue;
    if (current_call_.exchange(kNoCall) == kNoCall) continue;
    ++left_behind_;
    wary_until_ = now + kPauseAfterTrouble;
    name_this_thread(thread_name_);
    return run_loop_(std::move(thread_));
  }
}

void Standby::dismiss() {
  if (!thread_.joinable()) return;
  is_dismissed_ = true;
  alarm_.set(std::chrono::steady_clock::now());
  thread_.join();
}

}  // namespace farblk
