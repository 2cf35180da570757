#include "client/remote/background_flush.h"

#include <algorithm>

namespace farblk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestLookInterval = 500ms;  // The queues only count, so we have to look.
constexpr Duration kPauseAfterFailure = 10s;
constexpr Duration kPauseAfterOverflow = 10s;
// At most ten logfuls a second are then copied. With the default size, that is a tenth of a core.
constexpr Duration kLeastPauseUnderLoad = 100ms;
constexpr Duration kLongestPauseUnderLoad = 60s;
constexpr int kPausePerTimeLost = 19;  // So syncs take about a twentieth of the load's time.

}  // namespace

BackgroundFlush::BackgroundFlush(BlockClient& client, RemoteIo& io, WriteLedger& ledger,
                                 Duration idle_time, std::function<void()> ended)
    : client_(client),
      loop_(client.loop()),
      io_(io),
      ledger_(ledger),
      log_(ledger.copies()),
      idle_time_(idle_time),
      ended_(std::move(ended)),
      look_(loop_, [this] { look(); }),
      make_room_(loop_, [this] {
        if (!log_has_gaps()) flush();
      }) {
  kind = IoKind::flush;
  done = [](Io& self) { static_cast<BackgroundFlush&>(self).on_done(); };
}

void BackgroundFlush::set_enabled(bool enabled) {
  is_enabled_ = enabled;
  look_.cancel();
  if (!enabled || (idle_time_ == Duration::zero() && log_.capacity() == 0)) return;
  enabled_at_ = last_write_ = next_after_failure_ = next_under_load_ = loop_.now();
  undisturbed_since_ = read_meter();
  look();
}

bool BackgroundFlush::log_has_gaps() const {
  return log_.mode() == ReplayLog::Mode::keeping && !log_.is_complete();
}

void BackgroundFlush::on_log_half_full() {
  if (const TimePoint since = log_.filling_since(); since > undisturbed_since_.time)
    undisturbed_since_ = {since, ledger_.answered_bytes() - ledger_.unflushed_bytes()};
  const TimePoint earliest = undisturbed_since_.time + kLeastPauseUnderLoad;
  make_room_.start(std::max({earliest, next_under_load_, loop_.now()}) - loop_.now());
}

void BackgroundFlush::look() {
  const bool flushes_when_idle = idle_time_ != Duration::zero();
  look_.start(flushes_when_idle ? std::min(idle_time_ / 2, kLongestLookInterval)
                                : kLongestLookInterval);
  const TimePoint now = loop_.now();
  const std::uint64_t before = std::exchange(writes_seen_, ledger_.answered_bytes());
  if (writes_seen_ != before) last_write_ = now;
  if (now - shrunk_at_ >= ElasticMemory::kShrinkInterval) {
    shrunk_at_ = now;
    log_.shrink();
  }
  if (!ledger_.has_unflushed_writes() || now < next_after_failure_) return;
  if (flushes_when_idle && now - last_write_ >= idle_time_) return flush();
  const bool has_eased = writes_seen_ != before && writes_seen_ - before < log_.capacity() / 4;
  const bool is_worth_a_try =
      writes_seen_ != before &&
      now > std::max(next_under_load_, undisturbed_since_.time + kPauseAfterOverflow);
  if (log_has_gaps() && (has_eased || is_worth_a_try)) flush();
}

void BackgroundFlush::flush() {
  if (!is_enabled_ || std::exchange(is_flushing_, true)) return;
  began_ = read_meter();
  io_.submit(*this, TimePoint::max(), RemoteIo::Sender::mapping);
}

// How much sooner the writes during the flush would have ended at the speed from before it. If
// there were none, the load has ended.
Duration BackgroundFlush::time_lost_until(const Reading& end) const {
  const auto before = static_cast<double>(began_.writes - undisturbed_since_.writes);
  const auto during = static_cast<double>(end.writes - began_.writes);
  const Duration taken = end.time - began_.time;
  const auto needed = (began_.time - undisturbed_since_.time) * (during / std::max(before, 1.0));
  return during != 0 && needed < taken ? std::chrono::duration_cast<Duration>(taken - needed)
                                       : Duration();
}

void BackgroundFlush::on_done() {
  is_flushing_ = false;
  const Reading end = read_meter();
  const bool has_met_outage =
      client_.has_lost_a_path_since(began_.time) || enabled_at_ > began_.time;
  const Duration lost = has_met_outage ? Duration() : time_lost_until(end);
  next_under_load_ = end.time + std::min(kPausePerTimeLost * lost, kLongestPauseUnderLoad);
  undisturbed_since_ = end;
  if (error != 0) next_after_failure_ = end.time + kPauseAfterFailure;
  ended_();
}

}  // namespace farblk
