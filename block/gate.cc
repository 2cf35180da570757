#include "block/gate.h"

#include <algorithm>
#include <utility>

#include "block/filters/throttle.h"
#include "core/loop/join.h"

namespace farblk {
namespace {

bool is_a_write(const Io& io) { return modifies(io.kind); }

}  // namespace

Gate::Hold Gate::quiesce(EventLoop& loop, std::function<void()> drained) {
  const std::lock_guard lock(mutex_);
  ++holds_;
  is_closed_ = true;
  // Each view counts its writes on its own thread, so each is asked there. By then it has seen the
  // gate close.
  Join all([&loop, drained = std::move(drained)] { loop.post(drained); });
  for (GatedDisk* view : views_) {
    view->loop_.post([view, alive = view->lifeline_.watch(), done = all.add_part()] {
      alive.holds() ? view->after_started_writes(done) : done();
    });
  }
  return {this, [](Gate* held) {
            const std::lock_guard reopening(held->mutex_);
            --held->holds_;
            held->on_change();
          }};
}

std::optional<TimePoint> Gate::oldest_request() const {
  const std::lock_guard lock(mutex_);
  TimePoint oldest = TimePoint::max();
  for (const GatedDisk* view : views_) oldest = std::min(oldest, view->watch_.oldest());
  return oldest == TimePoint::max() ? std::nullopt : std::optional(oldest);
}

void Gate::on_change() {
  is_closed_ = holds_ != 0 || !line_.empty();
  for (GatedDisk* view : std::exchange(awaiting_change_, {})) view->start_held_writes_soon();
}

GatedDisk::GatedDisk(EventLoop& loop, std::shared_ptr<Disk> disk, Gate& gate)
    : loop_(loop),
      gate_(gate),
      room_line_(loop, [this](Io& write) { admit_write(static_cast<Passage&>(write)); }),
      completer_(loop),
      watch_(loop, [this](const RequestWatch::Entry& entry) { return locate(entry); }),
      disk_(std::move(disk)) {
  const std::lock_guard lock(gate_.mutex_);
  gate_.views_.push_back(this);
}

GatedDisk::GatedDisk(EventLoop& loop, const std::shared_ptr<ThrottledDisk>& disk, Gate& gate)
    : GatedDisk(loop, std::shared_ptr<Disk>(disk), gate) {
  throttled_ = disk.get();
}

GatedDisk::~GatedDisk() {
  gate_.writes_without_room_ -= writes_without_room_;
  const std::lock_guard lock(gate_.mutex_);
  std::erase(gate_.views_, this);
  std::erase(gate_.awaiting_change_, this);
  if (std::erase(gate_.line_, this) != 0) gate_.on_change();
}

void GatedDisk::after_started_writes(std::function<void()> work) {
  if (started_writes_ == 0) return work();
  awaiting_writes_.push_back(std::move(work));
  if (throttled_ != nullptr) throttled_->start_delayed_writes();
}

void GatedDisk::submit(Io& io) {
  Passage& passage = passages_.take();
  passage.stand_in_for<Passage>(io, *this);
  watch_.add(passage.age, passage);
  modifies(io.kind) ? admit_write(passage) : start(passage);
}

void GatedDisk::admit_write(Passage& passage) {
  if (refusal_ != 0) return fail(passage, refusal_);
  has_had_write_ = true;
  if (held_.empty() && may_start_write()) return start(passage);
  passage.is_held = true;
  held_.push_back(passage);
}

void GatedDisk::exempt_replay_from_limit() {
  if (throttled_ != nullptr) throttled_->exempt_replay();
}

bool GatedDisk::is_at_its_limit() const {
  return throttled_ != nullptr && throttled_->is_delaying_any();
}

bool GatedDisk::is_first_in_line() {
  const std::lock_guard lock(gate_.mutex_);
  const auto first = std::ranges::find_if(
      gate_.line_, [this](const GatedDisk* holder) { return uses_permit_ || holder->has_permit_; });
  if (gate_.holds_ == 0 && (first == gate_.line_.end() || *first == this)) return true;
  if (std::ranges::count(gate_.awaiting_change_, this) == 0) gate_.awaiting_change_.push_back(this);
  return false;
}

bool GatedDisk::may_start_write() {
  if (!may_write()) return false;
  if (has_permit_) return true;
  if (!std::exchange(has_asked_, true)) ask_permit_();
  return false;
}

void GatedDisk::leave_hold(Passage& passage) {
  if (std::exchange(passage.is_held, false)) passage.unlink();
  if (modifies(passage.kind)) ++started_writes_;
}

void GatedDisk::start(Passage& passage) {
  leave_hold(passage);
  disk_->submit(passage);
}

// Counted like any other request, so that the view is not idle before it has been answered.
void GatedDisk::fail(Passage& passage, int error) {
  leave_hold(passage);
  completer_.finish_later(passage, error);
}

bool GatedDisk::waits_for_room(Passage& passage) {
  if (!passage.admitted) passage.admitted = passage.age.since;
  passage.error = refusal_ != 0 ? refusal_ : room_line_.offer(passage);
  if (passage.error != 0) return false;
  if (!std::exchange(passage.lacks_room, true)) {
    ++writes_without_room_;
    ++gate_.writes_without_room_;
  }
  if (is_abandoned && is_abandoned(*passage.original)) cancel_unstarted(is_abandoned);
  return true;
}

void GatedDisk::stop_waiting_for_room(Passage& passage) {
  passage.lacks_room = false;
  --gate_.writes_without_room_;
  room_line_.on_ended(passage);
  if (--writes_without_room_ == 0) start_held_writes_soon();
}

void GatedDisk::on_done(Passage& passage) {
  if (modifies(passage.kind) && !gate_.write_mark_) gate_.write_mark_ = true;
  if (modifies(passage.kind) && --started_writes_ == 0) {
    for (const auto& drained : std::exchange(awaiting_writes_, {})) drained();
  }
  if (passage.error == kNoRoom && modifies(passage.kind) && waits_for_room(passage)) return;
  if (passage.lacks_room) stop_waiting_for_room(passage);
  watch_.remove(passage.age);
  passages_.give_back(passage);
  report_if_closed();
  passage.original->finish(passage.error);
}

std::string_view GatedDisk::locate(const RequestWatch::Entry& entry) {
  const auto& passage = static_cast<const Passage&>(*entry.io);
  if (passage.is_held) return "the gate";
  if (passage.lacks_room) return "room in the pool";
  if (throttled_ != nullptr && throttled_->is_delaying(*entry.io)) return "the limit";
  return disk_->holdup(entry.since);
}

void GatedDisk::start_held_writes() {
  while (!held_.empty() && may_start_write()) start(held_.front());
  if (on_writable) on_writable();
}

void GatedDisk::start_held_writes_soon() {
  loop_.post(lifeline_.guard([this] { start_held_writes(); }));
}

void GatedDisk::set_paused(bool paused) {
  paused_ = paused;
  if (!paused) start_held_writes();
}

void GatedDisk::permit_writes() {
  has_permit_ = true;
  start_held_writes();
}

bool GatedDisk::revoke_idle_permit() {
  if (std::exchange(has_had_write_, false) || has_writes()) return false;
  if (has_permit_.exchange(false)) has_asked_ = false;
  return true;
}

void GatedDisk::deny_permit(int error) {
  has_asked_ = false;
  fail_unstarted(error, is_a_write);
}

void GatedDisk::fail_unstarted(int error, const IoTest& is_meant) {
  held_.for_each([&](Passage& passage) {
    if (is_meant(*passage.original)) fail(passage, error);
  });
  const IoTest stands_for_one = [&](const Io& io) {
    return is_meant(*static_cast<const Passage&>(io).original);
  };
  room_line_.remove(stands_for_one, [&](Io& write) { fail(static_cast<Passage&>(write), error); });
  if (throttled_ != nullptr) throttled_->fail_delayed(error, stands_for_one);
}

void GatedDisk::refuse_writes(int error, std::function<void()> ended) {
  if (refusal_ == 0) refusal_ = error;
  fail_unstarted(refusal_, is_a_write);
  if (ended) after_started_writes(std::move(ended));
}

void GatedDisk::hold_others() {
  if (std::exchange(holds_others_, true)) return;
  const std::lock_guard lock(gate_.mutex_);
  // Writes that have started cannot wait for anyone, so their view goes to the front of the line.
  gate_.line_.insert(started_writes_ != 0 ? gate_.line_.begin() : gate_.line_.end(), this);
  gate_.on_change();
}

void GatedDisk::release_others() {
  if (!std::exchange(holds_others_, false)) return;
  const std::lock_guard lock(gate_.mutex_);
  std::erase(gate_.line_, this);
  gate_.on_change();
}

void GatedDisk::close(std::function<void()> done) {
  closed_ = std::move(done);
  refusal_ = ECANCELED;
  cancel_unstarted([](const Io&) { return true; });
  report_if_closed();
}

// Posted, because a disk may not be destroyed from inside one of its own callbacks.
void GatedDisk::report_if_closed() {
  if (!closed_ || !is_idle()) return;
  loop_.post(lifeline_.guard([this] {
    if (closed_ && is_idle()) std::exchange(closed_, {})();
  }));
}

}  // namespace farblk
