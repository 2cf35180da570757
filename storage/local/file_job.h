#pragma once

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "core/loop/helpers.h"

namespace farblk {

// A request on its way to a file or block device, by any of the lanes.
struct FileJob : Helpers::Job {
  // Runs on `loop`, with `error` set.
  virtual void finish() = 0;
  bool is_unfinished() const { return error == 0 && progress < io->length; }

  Io* io = nullptr;
  EventLoop* loop = nullptr;
  std::uint64_t progress = 0;  // In bytes.
  int error = 0;

 protected:
  ~FileJob() = default;
};

}  // namespace farblk
