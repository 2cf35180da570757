#pragma once

#include <optional>

#include "core/loop/system_loop.h"
#include "vhost/block_requests.h"
#include "vhost/ring.h"

namespace farblk::vhost {

// One virtqueue from its set-up on: its eventfds, and its ring while that runs.
class Queue final : private BlockRequests::Source {
 public:
  // Both are called from the loop, and must not destroy the queue at once.
  struct Events {
    std::function<void()> drained;  // After drain() has returned false.
    std::function<void(const Error&)> failed;
  };

  Queue(SystemLoop& loop, const GuestMemory& memory, BlockRequests& requests, Events events);

  Ring::Setup setup;  // A running ring sees only changes of the addresses, at locate().

  // These throw.
  void set_call(Fd call);  // May be empty.
  void set_kick(Fd kick);
  void start(InflightMarks marks);
  void locate();

  bool is_running() const { return ring_.has_value(); }
  void set_enabled(bool is_enabled);
  // Takes no new request until it is started or enabled. Returns whether all have been answered.
  bool drain();
  void stop();     // Once it is drained.
  void abandon();  // Lets go of the ring at once. No answer may come after this.

 private:
  void on_answered(std::uint16_t head, std::uint32_t bytes_written) override;
  void on_room() override { work_.schedule(); }
  void work();
  void take_requests();
  bool is_idle() const { return unanswered_ == 0 && !(ring_ && ring_->has_leftovers()); }
  void call_guest();

  const GuestMemory& memory_;
  BlockRequests& requests_;
  Events events_;
  std::optional<Ring> ring_;
  Chain chain_;
  bool is_enabled_ = false, is_draining_ = false, owes_drained_ = false, owes_call_ = false;
  std::size_t unanswered_ = 0, unpublished_ = 0;  // The first includes the second.
  Fd kick_, call_;
  EdgeWatcher kick_watcher_;
  Operation calling_;
  Task work_;
};

}  // namespace farblk::vhost
