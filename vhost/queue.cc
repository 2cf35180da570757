#include "vhost/queue.h"

#include <fcntl.h>
#include <poll.h>

#include "core/system.h"

namespace farblk::vhost {

namespace {

// Reading or writing any other kind of file could hold up the loop.
void require_eventfd(const Fd& file) {
  if (read_link(file.path()) != "anon_inode:[eventfd]") {
    violation("a ring's descriptor is not an eventfd");
  }
}

}  // namespace

Queue::Queue(SystemLoop& loop, const GuestMemory& memory, BlockRequests& requests, Events events)
    : memory_(memory),
      requests_(requests),
      events_(std::move(events)),
      kick_watcher_(loop, [this](int) { work_.schedule(); }),
      calling_(loop.ring(),
               [this](int) {
                 if (owes_call_) call_guest();
               }),
      work_(loop, [this] { work(); }) {}

void Queue::set_call(Fd call) {
  if (call) {
    require_eventfd(call);
    fcntl(call.get(), F_SETFL, O_NONBLOCK);  // Or io_uring would hand each write to a thread.
  }
  calling_.cancel();
  call_ = std::move(call);
  if (ring_) call_guest();  // The last call may have gone to the old one.
}

void Queue::set_kick(Fd kick) {
  require_eventfd(kick);
  kick_watcher_.cancel();
  kick_ = std::move(kick);
  kick_watcher_.watch(kick_.get(), POLLIN);  // Each kick is news, so the counter is never read.
  work_.schedule();
}

void Queue::start(InflightMarks marks) {
  ring_.emplace(memory_, setup, std::move(marks));
  is_draining_ = false;
  work_.schedule();
  call_guest();  // A predecessor may have died between an answer and its call.
}

void Queue::locate() {
  if (ring_) ring_->locate(setup.addresses);
}

void Queue::set_enabled(bool is_enabled) {
  is_enabled_ = is_enabled;
  is_draining_ = false;
  work_.schedule();
}

bool Queue::drain() {
  is_draining_ = true;
  owes_drained_ = !is_idle();
  work_.schedule();
  return is_idle();
}

void Queue::stop() {
  if (ring_) setup.base = ring_->base();
  abandon();
}

void Queue::abandon() {
  ring_.reset();
  // A kick that comes now is for whoever runs the ring next.
  kick_watcher_.cancel();
  kick_.reset();
}

void Queue::on_answered(std::uint16_t head, std::uint32_t bytes_written) {
  ring_->answer(head, bytes_written);
  ++unpublished_;
  work_.schedule();
}

void Queue::work() {
  if (!ring_) return;
  try {
    if (ring_->publish()) call_guest();
    unanswered_ -= std::exchange(unpublished_, 0);
    take_requests();
    if (memory_.is_lost()) violation("the guest's memory has been taken away");
  } catch (const Error& error) {
    return events_.failed(error);
  }
  if (is_idle() && std::exchange(owes_drained_, false)) events_.drained();
}

void Queue::take_requests() {
  constexpr int kAtOnce = 256;
  // A write's data is copied as it is taken, and should be sent while the CPU still caches it.
  constexpr std::uint64_t kBytesAtOnce = 256 << 10;
  std::uint64_t bytes = 0;
  for (int count = 0; count < kAtOnce && bytes < kBytesAtOnce; ++count) {
    // Leftovers count as taken, so a drain has to carry them out.
    const bool may_take = is_draining_ ? ring_->has_leftovers() : is_enabled_;
    if (!may_take || !requests_.has_room(*this) || !ring_->take(chain_)) return;
    ++unanswered_;
    bytes += chain_.readable.size();
    requests_.serve(chain_, *this);
  }
  work_.schedule_next_turn();
}

// Through io_uring, which cannot block on a counter that the peer has filled.
void Queue::call_guest() {
  static constexpr std::uint64_t kOne = 1;
  owes_call_ = calling_.is_active();
  if (!call_ || owes_call_) return;
  calling_.start([this](io_uring_sqe* entry) {
    io_uring_prep_write(entry, call_.get(), &kOne, sizeof kOne, 0);
  });
}

}  // namespace farblk::vhost
