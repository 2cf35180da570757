#include "block/gate.h"

#include <algorithm>
#include <utility>

namespace farblk {

// Counts the views that still have writes running.
struct Gate::Quiescence : std::enable_shared_from_this<Quiescence> {
  Quiescence(Gate& closed, EventLoop& home) : gate(closed), loop(home) {}

  void on_view_drained() {
    if (--views_left != 0) return;
    loop.post([self = shared_from_this()] {
      const auto reopen = [](Gate* held) {
        const std::lock_guard lock(held->mutex_);
        --held->holds_;
        held->on_change();
      };
      std::exchange(self->done, {})(Hold(&self->gate, reopen));
    });
  }

  Gate& gate;
  EventLoop& loop;
  std::function<void(Hold)> done;
  std::atomic<std::size_t> views_left = 0;
};

void Gate::quiesce(EventLoop& loop, std::function<void(Hold)> done) {
  const auto quiescence = std::make_shared<Quiescence>(*this, loop);
  quiescence->done = std::move(done);
  const std::lock_guard lock(mutex_);
  ++holds_;
  is_closed_ = true;
  // Each view counts its writes on its own thread, so each is asked there. By then it has seen the
  // gate close. The extra count is ours, and serves the case of no views.
  quiescence->views_left = views_.size() + 1;
  for (GatedDisk* view : views_) {
    view->post([quiescence](GatedDisk* alive) {
      if (alive == nullptr || alive->started_writes_ == 0) return quiescence->on_view_drained();
      alive->awaiting_writes_.emplace_back([quiescence] { quiescence->on_view_drained(); });
    });
  }
  quiescence->on_view_drained();
}

void Gate::on_change() {
  is_closed_ = holds_ != 0 || !line_.empty();
  for (GatedDisk* view : std::exchange(awaiting_change_, {})) {
    view->post([](GatedDisk* alive) {
      if (alive != nullptr) alive->start_held_writes();
    });
  }
}

GatedDisk::GatedDisk(EventLoop& loop, std::shared_ptr<Disk> disk, Gate& gate)
    : loop_(loop), gate_(gate), completer_(loop), disk_(std::move(disk)) {
  const std::lock_guard lock(gate_.mutex_);
  gate_.views_.push_back(this);
}

GatedDisk::~GatedDisk() {
  *self_ = nullptr;
  const std::lock_guard lock(gate_.mutex_);
  std::erase(gate_.views_, this);
  std::erase(gate_.awaiting_change_, this);
  if (std::erase(gate_.line_, this) != 0) gate_.on_change();
}

void GatedDisk::post(std::function<void(GatedDisk*)> work) {
  loop_.post([self = self_, work = std::move(work)] { work(*self); });
}

void GatedDisk::submit(Io& io) {
  if (!modifies(io.kind)) return start(io);
  if (refusal_ != 0) return fail(io, refusal_);
  if (held_.empty() && may_start_write()) return start(io);
  held_.push_back(io);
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

Relay<GatedDisk>& GatedDisk::relay_for(Io& io) {
  Relay<GatedDisk>& relay = relays_.take();
  relay.stand_in_for(io, *this);
  if (modifies(io.kind)) ++started_writes_;
  return relay;
}

void GatedDisk::start(Io& io) { disk_->submit(relay_for(io)); }

// Counted like any other request, so that the view is not idle before it has been answered.
void GatedDisk::fail(Io& io, int error) { completer_.finish_later(relay_for(io), error); }

void GatedDisk::on_done(Relay<GatedDisk>& relay) {
  relays_.give_back(relay);
  if (modifies(relay.kind) && --started_writes_ == 0) {
    for (const auto& drained : std::exchange(awaiting_writes_, {})) drained();
  }
  report_if_closed();
  relay.original->finish(relay.error);
}

void GatedDisk::start_held_writes() {
  while (!held_.empty() && may_start_write()) start(*held_.pop_front());
  if (on_writable) on_writable();
}

void GatedDisk::set_paused(bool paused) {
  paused_ = paused;
  if (!paused) start_held_writes();
}

void GatedDisk::permit_writes() {
  has_permit_ = true;
  start_held_writes();
}

void GatedDisk::deny_permit(int error) {
  has_asked_ = false;
  fail_held_writes(error);
}

void GatedDisk::fail_held_writes(int error) {
  while (Io* io = held_.pop_front()) fail(*io, error);
}

void GatedDisk::refuse_writes(int error) {
  refusal_ = error;
  fail_held_writes(error);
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
  refuse_writes(ECANCELED);
  report_if_closed();
}

// Posted, because a disk may not be destroyed from inside one of its own callbacks.
void GatedDisk::report_if_closed() {
  if (!closed_ || !is_idle()) return;
  post([](GatedDisk* alive) {
    if (alive != nullptr && alive->closed_ && alive->is_idle()) std::exchange(alive->closed_, {})();
  });
}

}  // namespace farblk
