// The real loop. Sockets are served by plain system calls, once epoll says that they are ready.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "core/check.h"
#include "core/fd.h"
#include "core/loop/event_loop.h"
#include "core/loop/operation.h"
#include "core/loop/polling.h"
#include "core/loop/standby.h"

namespace farblk {

// Makes calls to a disk. It does so with nothing else on the stack, so that its thread can be left
// behind in one. Destroying it cancels it.
class DiskCaller : public ListNode {
 public:
  // Both return false if the thread has lost the loop, and must then leave it untouched.
  [[nodiscard]] virtual bool call() = 0;
  [[nodiscard]] virtual bool untie() { return true; }  // See SystemLoop::tie().

 protected:
  explicit DiskCaller(const void* disk) : disk_(disk) {}  // It is only compared.
  ~DiskCaller() = default;

 private:
  friend SystemLoop;
  const void* disk_;
};

class SystemLoop final : public EventLoop {
 public:
  SystemLoop();
  ~SystemLoop() override;
  static SystemLoop& of(Loop& loop) { return dynamic_cast<SystemLoop&>(loop); }

  void run() override { static_cast<void>(run_while_ours()); }
  void stop() override;
  void post(std::function<void()> work) override;
  bool is_this_thread() const override;
  Uuid random_uuid() override;

  // Returns true after stop(), and false if another thread has taken the loop over.
  [[nodiscard]] bool run_while_ours();
  // Runs turns until `condition` holds or `limit` has passed, and says whether it holds.
  bool run_until(const std::function<bool()>& condition, Duration limit);

  Poller& poller() { return poller_; }
  OperationRing& ring() { return ring_; }

  // The longest that it polls before it sleeps, while it is busy. From the loop's thread.
  void set_poll_limit(Duration limit) { polling_.set_limit(limit); }
  Duration poll_limit() const { return polling_.limit(); }

  void set_standby(Standby& standby) { standby_ = &standby; }
  // Null if calls that may wait have to go to a helper thread.
  Standby* standby() {
    return standby_ != nullptr && standby_->can_cover(now()) ? standby_ : nullptr;
  }
  // Has it called after this turn's events and before its tasks.
  void schedule(DiskCaller& caller);
  bool serves_one_disk() const { return now() >= shared_until_; }  // Lately.
  // For a caller that makes requests which only this thread can complete. It is called whenever the
  // eventfd `bell` is written to, and has to untie() before the thread calls another disk, where it
  // might get stuck. Returns false if the bell cannot be watched.
  [[nodiscard]] bool tie(DiskCaller& caller, const std::shared_ptr<const Fd>& bell);
  bool is_tied_to(const DiskCaller& caller) const { return tied_ == &caller; }
  void forget_tie() { tied_ = nullptr; }  // Once those requests have ended.

 private:
  bool turn(TimePoint latest);
  bool run_disk_callers();
  void report_slow_turn();
  bool is_busy();
  void wait(TimePoint deadline);
  bool poll(TimePoint until);
  void sleep(TimePoint deadline);
  void run_posted();

  Poller poller_;
  OperationRing ring_{*this};
  PollingPolicy polling_;
  Alarm alarm_;
  TimePoint alarm_at_ = TimePoint::max();
  EdgeWatcher alarm_watcher_;

  Standby* standby_ = nullptr;
  List<DiskCaller> callers_;
  DiskCaller* tied_ = nullptr;
  std::shared_ptr<const Fd> bell_;  // Its thread may end before the next one stops watching it.
  EdgeWatcher bell_watcher_;
  const void* last_disk_ = nullptr;
  TimePoint shared_until_;

  std::atomic<std::thread::id> thread_ = std::this_thread::get_id();
  bool stopping_ = false;
  std::mutex posted_mutex_;
  std::vector<std::function<void()>> posted_, running_;
  // A loop that is awake finds posts by itself, which spares both sides their system calls.
  std::atomic<bool> has_posts_ = false, is_asleep_ = false;
  Fd wakeup_;
  EdgeWatcher wakeup_watcher_;
};

}  // namespace farblk
