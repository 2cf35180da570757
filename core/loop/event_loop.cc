#include "core/loop/event_loop.h"

#include <algorithm>
#include <utility>

#include "core/log_audience.h"
#include "core/loop/helpers.h"

namespace farblk {

EventLoop::~EventLoop() { drop_pending_work(); }

void EventLoop::run_aside(Helpers& helpers, std::function<void()> work) {
  helpers.submit(std::move(work));
}

void EventLoop::after(Duration delay, std::function<void()> work) {
  const std::uint64_t id = one_shots_made_++;
  auto timer = std::make_unique<Timer>(*this, [this, id, work = log::carry(std::move(work))] {
    dispose(std::move(one_shots_.extract(id).mapped()));
    work();
  });
  timer->start(delay);
  one_shots_.emplace(id, std::move(timer));
}

void EventLoop::dispose(std::shared_ptr<void> object) { disposed_.push_back(std::move(object)); }

void EventLoop::run_due_timers() {
  while (!timers_.empty() && timers_.begin()->first <= now_) {
    Timer& timer = *timers_.begin()->second;
    timer.cancel();
    timer.work_();
  }
}

void EventLoop::run_tasks() {
  // Bounded, so that tasks which schedule each other cannot keep the loop from its I/O.
  constexpr int kMaxRounds = 8;
  tasks_.splice(put_off_);
  for (int round = 0; round < kMaxRounds && !tasks_.empty(); ++round) {
    List<Task> due;
    due.splice(tasks_);
    while (Task* task = due.pop_front()) task->work_();
  }
  put_off_.splice(being_put_off_);
  if (!disposed_.empty()) std::exchange(disposed_, {}).clear();
}

TimePoint EventLoop::next_deadline() const {
  return timers_.empty() ? TimePoint::max() : timers_.begin()->first;
}

void EventLoop::drop_pending_work() {
  while (!one_shots_.empty() || !disposed_.empty()) {
    std::exchange(one_shots_, {}).clear();
    std::exchange(disposed_, {}).clear();
  }
}

Timer::Timer(EventLoop& loop, std::function<void()> work) : loop_(loop), work_(std::move(work)) {
  EventLoop::Timers maker;
  spare_ = maker.extract(maker.emplace(TimePoint(), this));
}

void Timer::start(Duration delay) {
  cancel();
  // At least a nanosecond, so that a timer which restarts itself waits for the next turn.
  spare_.key() = loop_.now() + std::clamp(delay, Duration(1), TimePoint::max() - loop_.now());
  position_ = loop_.timers_.insert(std::exchange(spare_, {}));
}

void Timer::cancel() {
  if (is_running()) spare_ = loop_.timers_.extract(position_);
}

}  // namespace farblk
