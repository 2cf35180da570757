#include "daemon/volume/mirror.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

using namespace std::chrono_literals;

constexpr Duration kShortRound = 250ms;
constexpr Duration kPauseBetweenShortRounds = 10ms;
constexpr int kRestPerWork = 4;
constexpr unsigned kHighestUrgency = 1 + WriteBrake::kHardest;
constexpr std::uint64_t kGentleBatch = 4 << 20, kLargestBatch = 64 << 20;
// A longer range may be mostly holes, which need not be read.
constexpr std::uint64_t kLongestToRead = 1 << 20, kLongestToSurvey = 1 << 30;
// The target's writeback then counts as our work, and the last flush has little to do.
constexpr std::uint64_t kCopiedPerFlush = 128 << 20;

}  // namespace

Mirror::Origin::Origin(EventLoop& loop, std::shared_ptr<Volume> its_volume)
    : volume(std::move(its_volume)),
      storage(volume->storage()),
      reads(storage->open(loop)),
      flushes(volume->stack().open_ungated(loop)),
      brake(loop, volume->stack().gate()) {}

Mirror::Mirror(EventLoop& loop, std::shared_ptr<Volume> volume, Storage& target, Options options,
               Events events)
    : loop_(loop),
      options_(options),
      events_(std::move(events)),
      source_(std::make_unique<Origin>(loop, std::move(volume))),
      target_(target.open(loop)),
      copy_(*source_->reads, *target_, options.keeps_allocated, [this] { on_request_ended(); }),
      round_began_at_(loop.now()),
      step_began_at_(loop.now()),
      next_step_(loop, [this] { take_step(); }) {
  const Geometry from = source_->reads->geometry();
  const Geometry to = target_->geometry();
  tracker().start(from.size, std::max(from.block_size, to.block_size));
  // The clients get all of a larger device, and must not find another's data there.
  copy_.add({{from.size, to.size - from.size}, true, options.is_target_blank});
  on_request_ended();
}

std::uint64_t Mirror::bytes_left() const {
  return has_stopped_ ? 0 : tracker().changed_bytes() + copy_.bytes_left();
}

void Mirror::finish(std::function<void()> done) {
  finished_ = std::move(done);
  is_final_round_ = false;
  if (next_step_.is_running()) next_step_.start({});
}

void Mirror::carry_on() {
  finished_ = nullptr;
  is_final_round_ = false;
}

void Mirror::stop() {
  if (std::exchange(has_stopped_, true)) return;
  tracker().stop();
  source_->brake.apply(0);
  copy_.cancel();
  next_step_.start({});
}

bool Mirror::is_busy() const {
  return !copy_.is_idle() || source_call_.is_running() || target_call_.is_running();
}

void Mirror::on_request_ended() {
  if (has_stopped_ || has_failed()) return next_step_.start({});
  source_->brake.apply(std::max(urgency_, 1U) - 1);
  if (!is_busy()) rest();
}

bool Mirror::has_failed() {
  auto failure = copy_.failure();
  if (!source_call_.is_running() && source_call_.error != 0) failure = {source_call_.error, false};
  if (!target_call_.is_running() && target_call_.error != 0) failure = {target_call_.error, true};
  if (!failure) return false;
  stop();
  const bool is_full = failure->error == ENOSPC || failure->error == EDQUOT;
  events_.failed(
      Error(failure->error,
            failure->is_of_target ? "cannot write to the target" : "cannot read or flush the disk",
            is_full && failure->is_of_target   ? "it has no room left"
            : failure->error == kNotServedHere ? "Ceph has shut this daemon out"
                                               : ""));
  return true;
}

void Mirror::rest() {
  are_clients_busy_ = tracker().take_sign_of_use();
  const Duration work = loop_.now() - step_began_at_;
  Duration pause = are_clients_busy_ ? work * kRestPerWork : Duration();
  if (options_.bytes_per_second != 0) {
    const std::uint64_t bytes = copy_.bytes_copied() - copied_before_step_;
    pause = Duration(bytes * std::nano::den / options_.bytes_per_second) - work;
  }
  const bool is_in_a_hurry = finished_ || urgency_ != 0 || is_flushing_for_end_;
  next_step_.start(is_in_a_hurry ? Duration() : std::max(pause, Duration()));
}

// One step ends before the next begins, so no two requests to the target overlap.
void Mirror::take_step() {
  if (has_stopped_) {
    if (!copy_.uses_source() && !source_call_.is_running()) source_.reset();
    return;
  }
  if (std::exchange(is_flushing_for_end_, false)) return end_round();
  step_began_at_ = loop_.now();
  copied_before_step_ = copy_.bytes_copied();
  if (finished_ && !is_final_round_ && !is_first_round_) begin_round();
  if (copy_.bytes_copied() - copied_before_flush_ >= kCopiedPerFlush) return flush(false);
  if (start_batch()) return;
  is_flushing_for_end_ = true;
  flush(!is_final_round_);  // A standstill has flushed the source.
}

// Returns false at the end of the round.
bool Mirror::start_batch() {
  std::uint64_t budget = are_clients_busy_ && urgency_ == 0 ? kGentleBatch : kLargestBatch;
  if (options_.bytes_per_second != 0 && urgency_ == 0 && !finished_)
    budget = std::clamp<std::uint64_t>(options_.bytes_per_second / 20, 1, kLargestBatch);
  for (std::uint64_t taken = 0; taken < budget;) {
    const bool may_be_holes = position_ >= holes_known_until_;
    const auto range = tracker().take(position_, may_be_holes ? kLongestToSurvey : budget - taken);
    if (!range) break;
    if (may_be_holes && range->length > std::min(kLongestToRead, budget)) {
      look_for_holes(*range);
      return true;
    }
    copy_.add({*range, false, is_first_round_ && options_.is_target_blank});
    position_ = round_up(range->end(), tracker().grain());
    taken += range->length;
  }
  return !copy_.is_idle();
}

// All of the range but its holes counts as changed again.
void Mirror::look_for_holes(ByteRange range) {
  source_call_.find_extents(*source_->reads, range, [this, range] {
    if (has_stopped_ || source_call_.error != 0) return on_request_ended();
    const std::uint64_t grain = tracker().grain();
    std::uint64_t offset = range.offset;
    std::uint64_t settled = range.offset;
    for (const Extent& extent : source_call_.extents) {
      const std::uint64_t begin = round_up(std::exchange(offset, offset + extent.length), grain);
      const std::uint64_t end = round_down(offset, grain);
      if (!extent.zero || begin >= end) continue;
      tracker().mark({settled, begin - settled});
      settled = end;
      copy_.add({{begin, end - begin}, true, is_first_round_ && options_.is_target_blank});
    }
    tracker().mark({settled, range.end() - settled});
    position_ = range.offset;
    holes_known_until_ = offset;
    on_request_ended();
  });
}

void Mirror::flush(bool source_too) {
  copied_before_flush_ = copy_.bytes_copied();
  target_call_.flush(*target_, [this] { on_request_ended(); });
  if (source_too) source_call_.flush(*source_->flushes, [this] { on_request_ended(); });
}

void Mirror::end_round() {
  if (finished_ && is_final_round_) {
    stop();
    return std::exchange(finished_, nullptr)();
  }
  const Duration time = loop_.now() - round_began_at_;
  const bool is_close = time < kShortRound || urgency_ == kHighestUrgency;
  if (!is_close && time > last_round_ / 10 * 7 && tracker().changed_bytes() != 0) {
    ++urgency_;
    log::at(urgency_ == 1 ? LogLevel::info : LogLevel::warning,
            "disk {}: its clients write faster than its move copies, so {}", source_->volume->id(),
            urgency_ == 1 ? "that goes at full speed now" : "their writes are slowed down");
  }
  last_round_ = time;
  is_first_round_ = false;
  begin_round();
  next_step_.start(is_close && !finished_ ? kPauseBetweenShortRounds : Duration());
  if (!finished_ && (is_close || tracker().changed_bytes() == 0)) events_.is_close();
}

// Only a round that has begun in the standstill finds all that is left.
void Mirror::begin_round() {
  position_ = holes_known_until_ = 0;
  round_began_at_ = loop_.now();
  is_final_round_ = finished_ != nullptr;
}

}  // namespace farblk
