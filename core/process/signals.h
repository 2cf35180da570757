#pragma once

#include <initializer_list>

#include "core/loop/system_loop.h"

namespace farblk {

// Delivers signals from the loop. Make it before any thread that does not block them itself. They
// stay blocked afterwards, so that a repeated one cannot cut a shutdown short. Ignores SIGPIPE.
class SignalWatcher {
 public:
  SignalWatcher(SystemLoop& loop, std::initializer_list<int> signals,
                std::function<void(int signal)> received);

 private:
  void take_one();

  std::function<void(int)> received_;
  Fd queue_;
  FdWatcher watcher_;
};

}  // namespace farblk
