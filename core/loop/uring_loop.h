// The real loop: one io_uring, entered once per turn.
#pragma once

#include <liburing.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "core/check.h"
#include "core/fd.h"
#include "core/loop/event_loop.h"
#include "core/loop/polling.h"

namespace farblk {

class UringLoop;

// One reusable io_uring request. `done` gets its result, from the loop and never from start().
// Declare it after the memory that it lends: its destructor waits until the kernel lets go.
class Operation : public ListNode {
 public:
  Operation(UringLoop& loop, std::function<void(int result)> done)
      : loop_(loop), done_(std::move(done)) {}
  ~Operation() { cancel(); }

  // `prepare` fills in the io_uring_sqe* that it is given.
  template <class Prepare>
  void start(Prepare prepare);
  bool is_active() const { return in_kernel_ || is_linked(); }
  bool is_in_kernel() const { return in_kernel_; }
  // Ends it now without calling `done`, and returns the result if it was active. Instant for
  // sockets and polls; disk I/O blocks the loop until it finishes, so drain that first.
  std::optional<int> cancel();

 private:
  friend class UringLoop;
  UringLoop& loop_;
  std::function<void(int)> done_;
  bool in_kernel_ = false;
  int result_ = 0;
};

// Reports once per watch() that a descriptor is ready. Destroy it before closing the descriptor.
class FdWatcher {
 public:
  FdWatcher(UringLoop& loop, std::function<void(int events)> ready);

  void watch(int fd, unsigned events);  // Poll events. Replaces an earlier watch.
  void cancel() { poll_.cancel(); }
  bool is_watching() const { return poll_.is_active(); }

 private:
  void start();

  std::function<void(int)> ready_;
  int fd_ = -1;
  unsigned events_ = 0;
  Operation poll_;
};

class UringLoop final : public EventLoop {
 public:
  UringLoop();
  ~UringLoop() override;
  static UringLoop& of(Loop& loop) { return dynamic_cast<UringLoop&>(loop); }

  void run() override;
  void stop() override;
  void post(std::function<void()> work) override;
  bool is_this_thread() const override;
  Uuid random_uuid() override;

  // The longest that it polls before it sleeps, while it is busy. From the loop's thread.
  void set_poll_limit(Duration limit) { polling_.set_limit(limit); }
  Duration poll_limit() const { return polling_.limit(); }
  // For a loop that serves one disk and nothing else: its slow turns are not reported.
  void allow_blocking() { may_block_ = true; }

  void submit_now();  // What was started, which would otherwise wait for the end of the turn.
  // For a request that the kernel does not let us cancel. It must have been lent no memory.
  void abandon(std::unique_ptr<Operation> operation);

  // Runs turns until `condition` holds or `limit` has passed, and says whether it holds.
  bool run_until(const std::function<bool()>& condition, Duration limit);

 private:
  friend class Operation;

  class Ring {
   public:
    Ring();
    Ring(const Ring&) = delete;
    Ring& operator=(const Ring&) = delete;
    ~Ring() { io_uring_queue_exit(&ring_); }
    io_uring* get() { return &ring_; }

   private:
    io_uring ring_{};
  };

  io_uring_sqe* next_entry();
  void turn(TimePoint latest);
  void report_slow_turn();
  void wait(TimePoint deadline);
  bool poll(TimePoint until);
  void enter(TimePoint deadline);
  void reap();
  void wait_for_cancellation(Operation& operation);
  void sleep(TimePoint deadline);
  void on_woken();
  void run_posted();

  Ring ring_;
  PollingPolicy polling_;
  bool may_block_ = false;
  List<Operation> completed_;
  std::vector<std::unique_ptr<Operation>> abandoned_;
  std::atomic<std::thread::id> thread_ = std::this_thread::get_id();
  std::atomic<bool> stopping_ = false;
  std::mutex posted_mutex_;
  std::vector<std::function<void()>> posted_, running_;
  // A loop that is awake finds posts by itself, which spares both sides their system calls.
  std::atomic<bool> has_posts_ = false, is_asleep_ = false;
  Fd wakeup_;
  FdWatcher wakeup_watcher_;
};

template <class Prepare>
void Operation::start(Prepare prepare) {
  FARBLK_CHECK(!is_active());
  io_uring_sqe* entry = loop_.next_entry();
  prepare(entry);
  io_uring_sqe_set_data(entry, this);
  in_kernel_ = true;
}

}  // namespace farblk
