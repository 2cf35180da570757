#include "core/loop/system_loop.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "core/log.h"
#include "core/log_audience.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {

std::unique_ptr<Loop> Loop::create() { return std::make_unique<SystemLoop>(); }

SystemLoop::SystemLoop()
    : alarm_watcher_(*this, [this](int) { alarm_at_ = TimePoint::max(); }),
      bell_watcher_(*this,
                    [this](int) {
                      if (tied_ != nullptr && !tied_->is_linked()) callers_.push_back(*tied_);
                    }),
      wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      wakeup_watcher_(*this, [](int) {}) {
  if (!wakeup_) throw Error(errno, "cannot create an event loop");
  set_now(std::chrono::steady_clock::now());
  // Neither is ever read: each write, and each time that is reached, is news of its own.
  alarm_watcher_.watch(alarm_.fd(), POLLIN);
  wakeup_watcher_.watch(wakeup_.get(), POLLIN);
}

SystemLoop::~SystemLoop() {
  do {
    std::exchange(posted_, {}).clear();
    drop_pending_work();
  } while (!posted_.empty());
}

bool SystemLoop::run_while_ours() {
  thread_ = std::this_thread::get_id();
  forget_tie();  // Those requests have stayed with the last thread.
  bell_watcher_.cancel();
  bell_.reset();
  while (!stopping_) {
    if (!turn(TimePoint::max())) return false;
  }
  stopping_ = false;
  return true;
}

bool SystemLoop::run_until(const std::function<bool()>& condition, Duration limit) {
  thread_ = std::this_thread::get_id();
  const TimePoint end = std::chrono::steady_clock::now() + limit;
  // A condition may depend on another thread or process, which does not wake this loop.
  constexpr std::chrono::milliseconds kRecheck{10};
  while (!condition()) {
    if (now() >= end) return false;
    turn(std::min(end, now() + kRecheck));
  }
  return true;
}

void SystemLoop::stop() {
  post([this] { stopping_ = true; });
}

void SystemLoop::post(std::function<void()> work) {
  // Only then, since it allocates.
  if (log::Transcript::is_kept()) work = log::carry(std::move(work));
  // All under the lock, so that the loop cannot run the work and be destroyed before we are done.
  const std::lock_guard lock(posted_mutex_);
  posted_.push_back(std::move(work));
  if (!has_posts_.exchange(true) && is_asleep_) eventfd_write(wakeup_.get(), 1);
}

bool SystemLoop::is_this_thread() const {
  return thread_.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

Uuid SystemLoop::random_uuid() { return farblk::random_uuid(); }

void SystemLoop::run_posted() {
  running_.clear();  // Not empty if one of them threw.
  {
    const std::lock_guard lock(posted_mutex_);
    running_.swap(posted_);
    has_posts_ = false;
  }
  for (auto& work : running_) work();
  running_.clear();
}

void SystemLoop::schedule(DiskCaller& caller) {
  constexpr std::chrono::seconds kMemory{1};
  if (last_disk_ != caller.disk_ && last_disk_ != nullptr) shared_until_ = now() + kMemory;
  last_disk_ = caller.disk_;
  if (!caller.is_linked()) callers_.push_back(caller);
}

bool SystemLoop::tie(DiskCaller& caller, const std::shared_ptr<const Fd>& bell) {
  try {
    if (!bell_watcher_.is_watching(bell->get())) {
      bell_watcher_.watch(bell->get(), POLLIN);
      bell_ = bell;
    }
  } catch (const Error& error) {
    log::warning("a disk is served more slowly: {}", error.what());
    return false;
  }
  tied_ = &caller;
  return true;
}

bool SystemLoop::turn(TimePoint latest) {
  if (ring_.is_in_use()) ring_.submit_and_report();
  if (is_busy()) {
    // The time first: all that had arrived by then is seen before a timer gives up on it.
    set_now(std::chrono::steady_clock::now());
    poller_.collect(false);
  } else {
    wait(std::min(latest, next_deadline()));
  }
  poller_.report();
  if (ring_.is_in_use()) ring_.submit_and_report();
  if (has_posts_) run_posted();
  // After the I/O, so that a timeout never overtakes the answer that it waits for.
  run_due_timers();
  if (!run_disk_callers()) return false;
  run_tasks();
  if (log::is_enabled(LogLevel::debug)) report_slow_turn();
  return true;
}

bool SystemLoop::is_busy() {
  return has_tasks() || poller_.has_reports() || !callers_.empty() || ring_.has_work();
}

bool SystemLoop::run_disk_callers() {
  // After this long, the answers leave and new requests are taken. The other callers keep their
  // place.
  constexpr std::chrono::milliseconds kShareOfTurn{1};
  for (std::optional<TimePoint> end; !callers_.empty();) {
    const bool must_untie = tied_ != nullptr && tied_->disk_ != callers_.front().disk_;
    if (must_untie && !tied_->untie()) return false;
    if (!callers_.pop_front()->call()) return false;
    if (callers_.empty()) break;
    const TimePoint time = std::chrono::steady_clock::now();
    if (!end) end = time + kShareOfTurn;
    if (time >= *end) break;
  }
  return true;
}

// A loop must never wait for anything but events. This shows an operator or a test where one does.
void SystemLoop::report_slow_turn() {
  constexpr std::chrono::milliseconds kLongestTurn{100};
  const auto time =
      std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - now());
  if (time < kLongestTurn) return;
  log::debug("a turn of the loop on thread {} took {} ms", read_attribute("/proc/thread-self/comm"),
             time.count());
}

void SystemLoop::wait(TimePoint deadline) {
  const TimePoint began = std::chrono::steady_clock::now();
  const TimePoint poll_until = std::min(deadline, polling_.poll_until(began));
  if (began < deadline && (poll_until <= began || !poll(poll_until))) sleep(deadline);
  set_now(std::chrono::steady_clock::now());
  polling_.on_waited(now() - began);
  // The sleep may have been cut short by a stop of the process, and answers have come meanwhile.
  if (now() >= deadline) poller_.collect(false);
}

void SystemLoop::sleep(TimePoint deadline) {
  // An alarm that is too early stays. Most timers are cancelled, and setting one is dear.
  if (deadline < alarm_at_) alarm_.set(alarm_at_ = deadline);
  // In this order, and post() in the other: so at least one of the two sees the other's flag.
  is_asleep_ = true;
  poller_.collect(!has_posts_);
  is_asleep_.store(false, std::memory_order_relaxed);
}

// Returns whether something has happened.
bool SystemLoop::poll(TimePoint until) {
  TimePoint next_yield;
  for (TimePoint time = std::chrono::steady_clock::now(); time < until;
       time = std::chrono::steady_clock::now()) {
    if (time >= next_yield) {
      sched_yield();
      const TimePoint back = std::chrono::steady_clock::now();
      polling_.on_yielded(time, back);
      next_yield = back + PollingPolicy::kYieldInterval;
    }
    poller_.collect(false);
    if (poller_.has_reports() || has_posts_) return true;
  }
  polling_.on_polled_in_vain(until);
  return false;
}

}  // namespace farblk
