#include "client/remote/background_flush.h"

namespace farblk {
namespace {

// The queues only count their writes, so we have to look.
constexpr int kLooksPerIdleTime = 2;
constexpr std::chrono::seconds kPauseAfterFailure{10};

}  // namespace

BackgroundFlush::BackgroundFlush(EventLoop& loop, RemoteIo& io, QueueAccount& account,
                                 ReplayStore& store, Duration idle_time,
                                 std::function<void()> ended)
    : loop_(loop),
      io_(io),
      account_(account),
      store_(store),
      idle_time_(idle_time),
      ended_(std::move(ended)),
      look_(loop, [this] { look(); }) {
  kind = IoKind::flush;
  done = [](Io& flush) { static_cast<BackgroundFlush&>(flush).on_done(); };
}

void BackgroundFlush::set_enabled(bool enabled) {
  is_enabled_ = enabled;
  if (!enabled || idle_time_ == Duration::zero()) return look_.cancel();
  last_write_ = next_try_ = loop_.now();
  look_.start(idle_time_ / kLooksPerIdleTime);
}

void BackgroundFlush::look() {
  look_.start(idle_time_ / kLooksPerIdleTime);
  const std::uint64_t before = std::exchange(writes_seen_, account_.answered_writes());
  if (writes_seen_ != before) last_write_ = loop_.now();
  if (!account_.has_unflushed_writes() || loop_.now() < next_try_) return;
  // A flush would only slow down a load that has outrun the store, so we wait until it eases.
  const bool may_catch_up = store_.mode() == ReplayStore::Mode::keeping && !store_.is_complete() &&
                            writes_seen_ - before < store_.capacity() / 4;
  if (may_catch_up || loop_.now() - last_write_ >= idle_time_) flush_now();
}

void BackgroundFlush::flush_now() {
  if (!is_enabled_ || std::exchange(is_flushing_, true)) return;
  mark_ = store_.before_flush();
  io_.submit(*this);
}

void BackgroundFlush::on_done() {
  is_flushing_ = false;
  if (error == 0) {
    store_.after_flush(mark_);
  } else {
    io_.pass_on_flush_error(error);
    next_try_ = loop_.now() + kPauseAfterFailure;
  }
  ended_();
}

}  // namespace farblk
