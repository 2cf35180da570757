#pragma once

#include <utility>

#include "block/disk.h"

namespace farblk {

// A request that is made now and then, and whose end calls a function. One runs at a time.
class Call : public Io {
 public:
  void flush(Disk& disk, std::function<void()> ended) {
    kind = IoKind::flush;
    start(disk, {}, std::move(ended));
  }

  // Afterwards, `extents` has the first of them.
  void find_extents(Disk& disk, ByteRange range, std::function<void()> ended) {
    kind = IoKind::extents;
    room_.resize(1024);
    extents = room_;
    start(disk, range, std::move(ended));
  }

  bool is_running() const { return ended_ != nullptr; }

 private:
  void start(Disk& disk, ByteRange range, std::function<void()> ended) {
    offset = range.offset;
    length = range.length;
    ended_ = std::move(ended);
    done = [](Io& io) { std::exchange(static_cast<Call&>(io).ended_, nullptr)(); };
    disk.submit(*this);
  }

  std::vector<Extent> room_;
  std::function<void()> ended_;
};

}  // namespace farblk
