// The interface in the middle: storages provide a Disk, front-ends consume one, filters do both.
#pragma once

#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "core/geometry.h"
#include "core/list.h"
#include "core/memory.h"

namespace farblk {

class PagePipe;

enum class IoKind : std::uint8_t {
  read,
  write,
  flush,  // Makes every write that was answered before it durable.
  trim,   // Leaves the contents undefined. May do nothing.
  zero,
  prefetch,  // May do nothing.
  extents,
};

inline constexpr std::array<std::string_view, 7> kIoKindNames{"read", "write",    "flush",  "trim",
                                                              "zero", "prefetch", "extents"};
constexpr std::string_view name_of(IoKind kind) {
  return kIoKindNames[static_cast<std::size_t>(kind)];
}

constexpr bool moves_data(IoKind kind) { return kind == IoKind::read || kind == IoKind::write; }
constexpr bool modifies(IoKind kind) {
  return kind == IoKind::write || kind == IoKind::trim || kind == IoKind::zero;
}

// A write has found the disk's pool full, and may succeed if it is sent again. No application gets
// this error: a view waits for room, and fails with ENOSPC in the end.
inline constexpr int kNoRoom = EXFULL;

// The daemon's turn to serve a disk that it shares with others has ended. This says nothing about
// the disk.
inline constexpr int kNotServedHere = EREMCHG;

// For a user that would only copy a read's data on, and so spares it a stop in cold memory.
class ReadSink {
 public:
  // A part of the data, which lasts until this returns. `start` counts from that of the request.
  virtual void take(std::uint64_t start, ConstBytes bytes) = 0;

 protected:
  ~ReadSink() = default;
};

// One request, owned by the caller, who leaves it and its buffer alone until `done` has run. The
// list node is the disk's to use meanwhile.
struct Io : ListNode {
  IoKind kind = IoKind::read;
  bool fua = false;        // Durable before it is answered.
  bool no_hole = false;    // Zero: keep the range allocated.
  bool fast_only = false;  // Zero: fail with ENOTSUP unless it is faster than writing.
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  std::byte* data = nullptr;  // Read and write: `length` bytes, page-aligned.
  // Read: a disk either leaves this alone and fills `data`, or gives it each byte at least
  // once before `done`.
  ReadSink* sink = nullptr;
  // Read: if not null, a disk that succeeds may fill this in and leave `data` alone. The caller
  // must use it within the turn.
  MappedBytes* mapped = nullptr;
  // Read: if not null, a disk that succeeds may load this empty pipe and leave `data` alone.
  PagePipe* pipe = nullptr;
  // Extents: the room, which the disk shrinks to what it filled. That is at least one extent, from
  // `offset` on, and may cover less than `length` but never more.
  std::span<Extent> extents;
  // Set by a filter that may delay or repeat the request, so that its deadline does not move.
  std::optional<std::chrono::steady_clock::time_point> admitted;

  void (*done)(Io&) = nullptr;
  int error = 0;  // 0 or an errno value. A read that succeeds has filled the whole buffer.

  void finish(int result) {
    error = result;
    done(*this);
  }
};

using IoTest = std::function<bool(const Io&)>;

// For a filter that must see a request end: a copy of it, to submit in its place.
template <class Filter>
struct Relay : Io {
  // Filter::on_done() gets the relay, as a `Derived`, when the disk beneath has ended it.
  template <class Derived = Relay>
  void stand_in_for(Io& io, Filter& owner) {
    kind = io.kind;
    fua = io.fua;
    no_hole = io.no_hole;
    fast_only = io.fast_only;
    offset = io.offset;
    length = io.length;
    data = io.data;
    sink = io.sink;
    mapped = io.mapped;
    pipe = io.pipe;
    extents = io.extents;
    admitted = io.admitted;
    done = [](Io& ended) {
      auto& relay = static_cast<Derived&>(ended);
      relay.original->extents = relay.extents;
      relay.filter->on_done(relay);
    };
    original = &io;
    filter = &owner;
  }

  Io* original = nullptr;
  Filter* filter = nullptr;
};

// The one check of a request from outside. Returns 0 or the errno value to answer with.
constexpr int validate(const Io& io, const Geometry& geometry) {
  if (io.kind == IoKind::flush) return 0;
  if (modifies(io.kind) && geometry.read_only) return EPERM;
  if (!fits(io.offset, io.length, geometry.size)) {
    return io.kind == IoKind::write || io.kind == IoKind::zero ? ENOSPC : EINVAL;
  }
  if (io.length == 0 || (moves_data(io.kind) && io.length > kMaxTransfer)) return EINVAL;
  return ((io.offset | io.length) & (geometry.block_size - 1)) == 0 ? 0 : EINVAL;
}

// Belongs to one loop. Destroy it only when idle, and not from inside one of its `done` calls.
class Disk {
 public:
  Disk() = default;
  Disk(const Disk&) = delete;
  Disk& operator=(const Disk&) = delete;
  virtual ~Disk() = default;

  // Only the size can change.
  virtual Geometry geometry() const = 0;
  // `io` has passed validate(). Its `done` runs once, from the loop and never inside this call.
  // Requests in flight together run in any order.
  virtual void submit(Io& io) = 0;
  // If not null, every buffer must come from here. It has room for at least kMaxTransfer.
  virtual Arena* arena() { return nullptr; }
  // For the log: what a request that came at `since`, and has not ended, is waiting for.
  virtual std::string_view holdup(std::chrono::steady_clock::time_point /*since*/) const {
    return "the disk";
  }
};

}  // namespace farblk
