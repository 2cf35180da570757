// A Disk in memory, whose requests a test can hold back and fail.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "block/completer.h"

namespace farblk::test {

class MemoryDisk final : public Disk {
 public:
  // Views on several loops may share `contents`, which must outlive them.
  MemoryDisk(EventLoop& loop, Bytes contents, Arena* arena = nullptr)
      : shape{.size = contents.size()}, contents_(contents), arena_(arena), completer_(loop) {}

  Geometry shape;
  int error = 0;      // What every request ends with.
  bool hold = false;  // New requests take no effect until release().
  std::size_t submitted = 0;
  std::function<void(const Io&)> observe;  // Sees each request as it is submitted.

  void release() {
    hold = false;
    while (Io* io = held_.pop_front()) run(*io);
  }

  Geometry geometry() const override { return shape; }
  Arena* arena() override { return arena_; }
  void submit(Io& io) override {
    ++submitted;
    if (observe) observe(io);
    if (hold) {
      held_.push_back(io);
    } else {
      run(io);
    }
  }

 private:
  void run(Io& io) {
    if (error == 0 && io.kind != IoKind::flush) apply(io, contents_.subspan(io.offset, io.length));
    completer_.finish_later(io, error);
  }

  static void apply(Io& io, Bytes range) {
    if (io.kind == IoKind::read) std::memcpy(io.data, range.data(), range.size());
    if (io.kind == IoKind::write) std::memcpy(range.data(), io.data, range.size());
    if (io.kind == IoKind::zero || io.kind == IoKind::trim) {
      std::memset(range.data(), 0, range.size());
    }
    if (io.kind == IoKind::extents) describe(io, range);
  }

  // Pages of zeroes count as holes.
  static void describe(Io& io, Bytes range) {
    std::size_t count = 0;
    while (!range.empty()) {
      const Bytes page = range.first(std::min(range.size(), kPageSize));
      const bool hole = std::ranges::all_of(page, [](std::byte b) { return b == std::byte{}; });
      if (count == 0 || io.extents[count - 1].hole != hole) {
        if (count == io.extents.size()) break;
        io.extents[count++] = {.hole = hole, .zero = hole};
      }
      io.extents[count - 1].length += page.size();
      range = range.subspan(page.size());
    }
    io.extents = io.extents.first(count);
  }

  Bytes contents_;
  Arena* arena_;
  List<Io> held_;
  Completer completer_;
};

}  // namespace farblk::test
