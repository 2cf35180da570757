#pragma once

#include <sys/timerfd.h>

#include "core/fd.h"
#include "core/loop/event_loop.h"
#include "farblk/error.h"

namespace farblk {

// A descriptor that becomes readable at a given time.
class Alarm {
 public:
  Alarm() : file_(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC)) {
    if (!file_) throw Error(errno, "cannot create a timer");
  }

  int fd() const { return file_.get(); }
  // Any thread. It replaces the earlier time, and may be in the past.
  void set(TimePoint time) const {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time.time_since_epoch());
    const itimerspec setting{.it_value = {.tv_sec = seconds.count(),
                                          .tv_nsec = (time.time_since_epoch() - seconds).count()}};
    timerfd_settime(file_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
  }
  void wait() const {
    std::uint64_t count = 0;
    TEMP_FAILURE_RETRY(read(file_.get(), &count, sizeof count));
  }

 private:
  Fd file_;
};

}  // namespace farblk
