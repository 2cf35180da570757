// The part of a loop that needs no kernel: a clock, timers and deferred work. Code written against
// it runs unchanged in the simulation.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "core/list.h"
#include "farblk/loop.h"
#include "farblk/types.h"

namespace farblk {

using Duration = std::chrono::nanoseconds;
using TimePoint = std::chrono::steady_clock::time_point;

class Helpers;
class Task;
class Timer;

class EventLoop : public Loop {
 public:
  ~EventLoop() override;
  static EventLoop& of(Loop& loop) { return static_cast<EventLoop&>(loop); }

  // As of the start of this turn.
  TimePoint now() const { return now_; }
  // In milliseconds, so that a `limit` which means "for ever" cannot overflow.
  bool has_passed(std::chrono::milliseconds limit, TimePoint since) const {
    return std::chrono::floor<std::chrono::milliseconds>(now_ - since) > limit;
  }
  virtual bool is_this_thread() const = 0;
  // Unpredictable, except in the simulation.
  virtual Uuid random_uuid() = 0;
  // For Offloader. The simulation has no threads, and runs `work` at a time of its own choosing.
  virtual void run_aside(Helpers& helpers, std::function<void()> work);

  void after(Duration delay, std::function<void()> work) override;
  // Destroys `object` at the end of this turn, when none of its callbacks is on the stack.
  void dispose(std::shared_ptr<void> object);

 protected:
  EventLoop() = default;
  void set_now(TimePoint now) { now_ = now; }
  void run_due_timers();
  void run_tasks();
  bool has_tasks() const { return !tasks_.empty() || !put_off_.empty() || !disposed_.empty(); }
  TimePoint next_deadline() const;  // TimePoint::max() if there is none.
  // For a derived destructor: what is dropped here may still need the derived loop.
  void drop_pending_work();

 private:
  friend class Task;
  friend class Timer;
  using Timers = std::multimap<TimePoint, Timer*>;

  TimePoint now_;
  List<Task> tasks_;
  List<Task> being_put_off_, put_off_;  // In this turn, and in the last.
  Timers timers_;
  std::map<std::uint64_t, std::unique_ptr<Timer>> one_shots_;
  std::uint64_t one_shots_made_ = 0;
  std::vector<std::shared_ptr<void>> disposed_;
};

// Work for the end of the current turn, once however often it was scheduled. This is how requests
// are batched without ever delaying a lone one. Destroying it cancels it.
class Task : public ListNode {
 public:
  Task(EventLoop& loop, std::function<void()> work) : loop_(loop), work_(std::move(work)) {}

  void schedule() {
    if (!is_linked()) loop_.tasks_.push_back(*this);
  }
  // After the next turn's I/O, and after the tasks that its completions schedule.
  void schedule_next_turn() {
    unlink();
    loop_.being_put_off_.push_back(*this);
  }
  void cancel() { unlink(); }

 private:
  friend class EventLoop;
  EventLoop& loop_;
  std::function<void()> work_;
};

// Fires once per start, and allocates only when constructed. Destroying it cancels it.
class Timer {
 public:
  Timer(EventLoop& loop, std::function<void()> work);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { cancel(); }

  void start(Duration delay);  // Replaces an earlier start.
  void cancel();
  bool is_running() const { return spare_.empty(); }

 private:
  friend class EventLoop;
  EventLoop& loop_;
  std::function<void()> work_;
  EventLoop::Timers::iterator position_;
  EventLoop::Timers::node_type spare_;  // Our node while it is out of the loop's map.
};

}  // namespace farblk
