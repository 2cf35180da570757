#include "tests/sim/world.h"

#include <fmt/format.h>

namespace farblk::sim {

Uuid World::uuid() {
  Uuid uuid;
  for (std::byte& byte : uuid) byte = static_cast<std::byte>(random_());
  return uuid;
}

void World::after(Duration delay, SimLoop* loop, const Life& life, std::function<void()> work) {
  events_.emplace(now_ + delay, Event{loop, life, std::move(work)});
}

bool World::run_until(const std::function<bool()>& condition, Duration limit) {
  const TimePoint end = now_ + limit;
  while (!condition()) {
    if (now_ >= end || !violation_.empty()) return false;
    step(end);
  }
  return true;
}

void World::step(TimePoint end) {
  TimePoint next = events_.empty() ? end : std::min(end, events_.begin()->first);
  SimLoop* sleeper = nullptr;
  for (SimLoop* loop : loops_) {
    if (loop->wakes_at() >= next) continue;
    next = loop->wakes_at();
    sleeper = loop;
  }
  now_ = std::max(now_, next);
  for (SimLoop* loop : loops_) loop->set_now(now_);
  if (sleeper != nullptr) {
    sleeper->turn([] {});
  } else if (next < end) {
    const Event event = std::move(events_.extract(events_.begin()).mapped());
    if (event.life.expired()) return;
    if (event.loop != nullptr) {
      event.loop->turn(event.work);
    } else {
      event.work();
    }
  }
}

void World::report(const std::string& violation) {
  const std::chrono::duration<double> time = now_ - TimePoint(1h);
  if (violation_.empty()) violation_ = fmt::format("at {:.6f} s: {}", time.count(), violation);
}

SimLoop::SimLoop(World& world) : world_(world) {
  world.loops_.push_back(this);
  set_now(world.now());
}

SimLoop::~SimLoop() {
  std::erase(world_.loops_, this);
  do {
    std::exchange(posted_, {}).clear();
    drop_pending_work();
  } while (!posted_.empty());
}

void SimLoop::post(std::function<void()> work) {
  posted_.push_back(std::move(work));
  world_.after(world_.up_to(world_.one_in(50) ? 20ms : 50us), this, life_, [this] {
    const auto first = std::move(posted_.front());
    posted_.pop_front();
    first();
  });
}

void SimLoop::run_aside(Helpers& helpers, std::function<void()> work) {
  const Duration stall =
      std::max({world_.stalls_[&helpers], helpers_hang_until, world_.now()}) - world_.now();
  world_.after(stall + world_.up_to(world_.one_in(20) ? 300ms : 3ms), nullptr, life_,
               std::move(work));
}

// Between turns, the scenario acts for whichever thread it needs.
bool SimLoop::is_this_thread() const {
  return world_.running_ == this || world_.running_ == nullptr;
}

void SimLoop::turn(const std::function<void()>& work) {
  world_.running_ = this;
  work();
  run_due_timers();
  run_tasks();
  world_.running_ = nullptr;
}

}  // namespace farblk::sim
