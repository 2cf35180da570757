// Simulated time, and loops that run on it. Everything random comes from one seed.
#pragma once

#include <deque>
#include <random>

#include "core/loop/event_loop.h"

namespace farblk::sim {

using namespace std::chrono_literals;

class SimLoop;
// Held by what a scheduled event needs; the event is dropped if that has been destroyed.
using Life = std::shared_ptr<void>;
inline Life new_life() { return std::make_shared<char>(); }

// Thrown where a story cannot go on.
struct Abort {
  std::string violation;
};

class World {
 public:
  explicit World(std::uint64_t seed) : random_(seed) {}

  // Not the standard distributions, whose results differ between libraries.
  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  bool one_in(std::uint64_t count) { return below(count) == 0; }
  Duration up_to(Duration limit) { return Duration(1 + below(limit.count())); }
  Uuid uuid();

  TimePoint now() const { return now_; }
  // Runs `work` as a turn of `loop`, or outside every loop if that is null.
  void after(Duration delay, SimLoop* loop, const Life& life, std::function<void()> work);
  // Whether the condition came true in time.
  bool run_until(const std::function<bool()>& condition, Duration limit);

  // Work that is offloaded to these threads does not run before then.
  void stall(const Helpers& helpers, Duration time) { stalls_[&helpers] = now_ + time; }

  void report(const std::string& violation);
  const std::string& violation() const { return violation_; }  // The first, or empty.
  std::uint64_t fingerprint() { return random_() ^ now_.time_since_epoch().count(); }

 private:
  friend class SimLoop;
  struct Event {
    SimLoop* loop;
    std::weak_ptr<void> life;
    std::function<void()> work;
  };
  void step(TimePoint end);

  std::mt19937_64 random_;
  TimePoint now_{1h};
  std::multimap<TimePoint, Event> events_;
  std::map<const Helpers*, TimePoint> stalls_;
  std::vector<SimLoop*> loops_;
  SimLoop* running_ = nullptr;
  std::string violation_;
};

// Stands for one thread. Posts reach it in order, after a random delay.
class SimLoop final : public EventLoop {
 public:
  explicit SimLoop(World& world);
  ~SimLoop() override;

  void run() override {}  // The world runs it.
  void stop() override {}
  void post(std::function<void()> work) override;
  bool is_this_thread() const override;
  Uuid random_uuid() override { return world_.uuid(); }
  void run_aside(Helpers& helpers, std::function<void()> work) override;
  void turn(const std::function<void()>& work);

  TimePoint helpers_hang_until;

 private:
  friend class World;
  TimePoint wakes_at() const { return has_tasks() ? world_.now() : next_deadline(); }

  World& world_;
  std::deque<std::function<void()>> posted_;
  Life life_ = new_life();
};

}  // namespace farblk::sim
