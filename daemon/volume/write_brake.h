#pragma once

#include "block/gate.h"

namespace farblk {

// Holds a volume's writes for a share of the time, so that a copy of it can catch up with them.
class WriteBrake {
 public:
  static constexpr unsigned kHardest = 4;

  WriteBrake(EventLoop& loop, Gate& gate)
      : loop_(loop), gate_(gate), turn_(loop, [this] { turn(); }) {}

  // For the next second, writes get half of the time at strength 1, a quarter at 2, and so on. So a
  // copy that hangs slows nobody down.
  void apply(unsigned strength) {
    strength_ = strength;
    until_ = loop_.now() + std::chrono::seconds(1);
    if (strength != 0 && !turn_.is_running()) turn();
  }

 private:
  void turn() {
    constexpr Duration kPeriod = std::chrono::milliseconds(50);
    const Duration free_time = kPeriod / (1 << strength_);
    if (std::exchange(hold_, nullptr)) return turn_.start(free_time);
    if (strength_ == 0 || loop_.now() >= until_) return;
    hold_ = gate_.quiesce(loop_, [] {});
    turn_.start(kPeriod - free_time);
  }

  EventLoop& loop_;
  Gate& gate_;
  unsigned strength_ = 0;
  TimePoint until_;
  Gate::Hold hold_;
  Timer turn_;
};

}  // namespace farblk
