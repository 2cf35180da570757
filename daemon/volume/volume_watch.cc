#include "daemon/volume/volume_watch.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

constexpr Duration kPatienceWithReading = std::chrono::milliseconds(250);
constexpr int kRestPerRound = 50;
constexpr Duration kShortestRest = std::chrono::seconds(1);
constexpr Duration kLongestRest = std::chrono::seconds(20);
constexpr std::uint64_t kRoomThatCounts = 4 << 20;  // Filesystems refuse writes with less left.

bool is_quiet(Volume& volume) {
  const bool has_requests = volume.stack().gate().oldest_request().has_value();
  return !volume.stack().gate().take_write_mark() && !has_requests &&
         volume.claims().rolling_back_to().empty();
}

}  // namespace

VolumeWatch::VolumeWatch(EventLoop& control, std::shared_ptr<Helpers> helpers)
    : control_(control),
      go_on_(control, [this] { go_on(); }),
      readers_(control, std::move(helpers)) {}

void VolumeWatch::add(const std::shared_ptr<Volume>& volume, std::string name) {
  subjects_.push_back({volume, std::move(name)});
  // At once, so that the command which adds it hears the warning.
  const auto& space = volume->vitals.space;
  judge_room(subjects_.back(), *volume, space ? space->may_yet_take : 0);
  if (!go_on_.is_running()) go_on_.start(kShortestRest);
}

void VolumeWatch::stop() {
  go_on_.cancel();
  readers_.cancel();
}

void VolumeWatch::go_on() {
  awaited_ = nullptr;
  if (!round_began_at_) {
    round_began_at_ = control_.now();
    next_ = subjects_.begin();
  }
  while (next_ != subjects_.end() && (next_->is_being_read || next_->volume.expired())) ++next_;
  next_ == subjects_.end() ? end_round() : start_reading(*next_++);
}

void VolumeWatch::start_reading(Subject& subject) {
  subject.is_being_read = true;
  awaited_ = &subject;
  go_on_.start(kPatienceWithReading);
  readers_.fetch(
      [weak = std::weak_ptr(subject.volume.lock()->storage())] {
        const auto storage = weak.lock();
        if (!storage) return Reading();
        return Reading{storage->measure_space(), storage->prompt_write_stamp()};
      },
      [this, &subject](const Reading& reading, const Error*) {
        subject.is_being_read = false;
        if (const auto volume = subject.volume.lock()) {
          volume->vitals.space = reading.space;
          note_writes(subject, *volume, reading.write_stamp);
        }
        if (awaited_ == &subject) go_on();
      });
}

// A new stamp is ours unless the volume has been quiet since before the last one was read. Growth
// changes it too, and may show in the size only by the next reading. So that one decides.
void VolumeWatch::note_writes(Subject& subject, Volume& volume, const std::string& stamp) {
  const bool has_writers = volume.claims().has_attached_writers();
  const std::pair shape(volume.geometry().size, has_writers);
  const bool is_steady =
      std::exchange(subject.shape, shape) == shape && !volume.storage()->has_unsettled_growth();
  subject.quiet_readings = is_quiet(volume) && is_steady ? subject.quiet_readings + 1 : 0;
  const bool is_foreign =
      std::exchange(subject.write_stamp, stamp) != stamp && subject.quiet_readings >= 2;
  if (!std::exchange(subject.is_in_doubt, is_foreign) || subject.quiet_readings == 0) return;
  ++volume.vitals.foreign_writes;
  if (has_writers) {
    volume.vitals.is_written_by_another = true;
  } else if (volume.claims().keeps_record()) {
    ++volume.notes().rewrites;
    volume.notes().fingerprint.reset();
    volume.claims().note_rewrite();
  }
}

void VolumeWatch::end_round() {
  std::erase_if(subjects_,
                [](const Subject& one) { return one.volume.expired() && !one.is_being_read; });
  std::map<std::string, std::uint64_t> demand;
  for (const Subject& subject : subjects_) {
    const auto volume = subject.volume.lock();
    if (!volume || volume->geometry().read_only) continue;
    if (const auto& space = volume->vitals.space) demand[space->pool] += space->may_yet_take;
  }
  for (Subject& subject : subjects_) {
    const auto volume = subject.volume.lock();
    if (!volume) continue;
    const auto& space = volume->vitals.space;
    judge_room(subject, *volume, space ? demand[space->pool] : 0);
  }
  const Duration time =
      control_.now() - std::exchange(round_began_at_, std::nullopt).value_or(control_.now());
  go_on_.start(std::clamp(time * kRestPerRound, kShortestRest, kLongestRest));
}

void VolumeWatch::judge_room(Subject& subject, Volume& volume, std::uint64_t demand_on_pool) {
  Vitals& vitals = volume.vitals;
  const Space space = vitals.space.value_or(Space());
  const bool was_nearly_full = vitals.is_pool_nearly_full;
  vitals.is_pool_nearly_full = !volume.geometry().read_only && space.may_yet_take != 0 &&
                               space.is_pool_short() && demand_on_pool > space.pool_free;
  if (vitals.is_pool_nearly_full && !was_nearly_full) {
    log::warning("export {}: its pool is nearly full: {} are free, and its disks may yet take {}",
                 subject.name, format_size(space.pool_free), format_size(demand_on_pool));
  }
  // Writers that were refused may have given up, which makes no room.
  const bool is_refusing = volume.stack().fullness().is_full(control_.now());
  if (is_refusing && !vitals.is_pool_full) subject.free_when_full = space.pool_free;
  vitals.is_pool_full = (is_refusing || vitals.is_pool_full) && vitals.is_pool_nearly_full &&
                        space.pool_free < subject.free_when_full + kRoomThatCounts;
}

}  // namespace farblk
