#pragma once

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

// For a Disk that knows a request's result inside submit(), where it may not call `done`.
class Completer {
 public:
  explicit Completer(EventLoop& loop) : task_(loop, [this] { finish_all(); }) {}

  void finish_later(Io& io, int error) {
    io.error = error;
    ready_.push_back(io);
    task_.schedule();
  }

 private:
  void finish_all() {
    List<Io> due;
    due.splice(ready_);
    while (Io* io = due.pop_front()) io->done(*io);
  }

  List<Io> ready_;
  Task task_;
};

}  // namespace farblk
