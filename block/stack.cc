#include "block/stack.h"

#include "block/filters/sector_disk.h"
#include "block/filters/trim_guard.h"
#include "block/filters/write_through.h"
#include "core/log.h"
#include "core/loop/join.h"
#include "core/loop/lifeline.h"

namespace farblk {

// Reads and flushes pass a closed gate, so for an exchange they wait here.
class Stack::Floor final : public Disk {
 public:
  // It is listed before it opens the base, so that it cannot miss an exchange.
  Floor(Stack& stack, EventLoop& loop)
      : stack_(stack), loop_(loop), exchange_(loop, [this] { exchange(); }) {
    const std::lock_guard lock(stack_.mutex_);
    stack_.floors_.push_back(this);
  }
  ~Floor() override {
    base_.reset();
    if (exchanged_) exchanged_();
    const std::lock_guard lock(stack_.mutex_);
    std::erase(stack_.floors_, this);
  }

  void open_base() { base_ = stack_.open_base(loop_); }

  // Any thread.
  void ask_for_exchange(std::function<void()> done) {
    loop_.post([this, alive = lifeline_.watch(), done = std::move(done)] {
      if (!alive.holds()) return done();
      exchanged_ = done;
      if (relays_.in_use() == 0) exchange();
    });
  }

  Geometry geometry() const override { return base_->geometry(); }
  Arena* arena() override { return base_->arena(); }

  void submit(Io& io) override {
    if (exchanged_) return waiting_.push_back(io);
    Relay<Floor>& relay = relays_.take();
    relay.stand_in_for(io, *this);
    base_->submit(relay);
  }

 private:
  friend Relay<Floor>;

  void on_done(Relay<Floor>& relay) {
    relays_.give_back(relay);
    stack_.tracker_.note(relay);
    if (exchanged_ && relays_.in_use() == 0) exchange_.start({});  // Not from the base's callback.
    relay.original->finish(relay.error);
  }

  void exchange() try {
    open_base();
    std::exchange(exchanged_, {})();
    while (Io* io = waiting_.pop_front()) submit(*io);
  } catch (const Error& error) {
    log::error("{} (still trying)", error.what());
    exchange_.start(std::chrono::seconds(1));
  }

  Stack& stack_;
  EventLoop& loop_;
  std::function<void()> exchanged_;  // While an exchange is due.
  List<Io> waiting_;
  Pool<Relay<Floor>> relays_;
  Timer exchange_;
  Lifeline lifeline_;
  std::shared_ptr<Disk> base_;
};

std::shared_ptr<Disk> Stack::open_base(EventLoop& loop) {
  std::unique_lock lock(mutex_);
  const Base base = setup_.base;
  lock.unlock();
  auto disk = base.open(loop);
  if (base.sector_size == 0) return disk;
  return std::make_shared<SectorDisk>(loop, std::move(disk), base.sector_size, range_lock_);
}

std::shared_ptr<Disk> Stack::open_ungated(EventLoop& loop) {
  std::shared_ptr<Disk> disk;
  if (setup_.is_on_storage) {
    auto floor = std::make_shared<Floor>(*this, loop);
    floor->open_base();
    disk = std::make_shared<RoomWatch>(loop, std::move(floor), fullness_);
  } else {
    disk = open_base(loop);
  }
  return setup_.durability ? setup_.durability(loop, std::move(disk)) : disk;
}

std::unique_ptr<GatedDisk> Stack::open(EventLoop& loop, Use use) {
  std::shared_ptr<Disk> disk = open_ungated(loop);
  if (const auto* is_wanted = setup_.writes_through)
    disk = std::make_shared<WriteThrough>(std::move(disk), use.syncs_each_write, *is_wanted);
  if (use.no_trim) disk = std::make_shared<TrimGuard>(loop, std::move(disk), use.no_trim);
  if (!use.comparisons.empty())
    disk = std::make_shared<ChangeMarker>(loop, std::move(disk), std::move(use.comparisons));
  if (use.meter) disk = std::make_shared<MeteredDisk>(loop, std::move(disk), use.meter);
  auto view = use.throttle
                  ? std::make_unique<GatedDisk>(
                        loop, std::make_shared<ThrottledDisk>(loop, disk, use.throttle), gate_)
                  : std::make_unique<GatedDisk>(loop, disk, gate_);
  view->report_slow_requests(use.slow_request, std::move(use.label));
  view->set_room_policy(std::move(use.room_policy));
  return view;
}

void Stack::rebuild(Base base, std::function<void()> done) {
  Join all(std::move(done));
  const std::lock_guard lock(mutex_);
  setup_.base = std::move(base);
  for (Floor* floor : floors_) floor->ask_for_exchange(all.add_part());
}

}  // namespace farblk
