// Requests that only io_uring can make, such as the commands of ublk. They belong to the thread
// that submits them, so they are not for a loop that has a Standby.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/check.h"
#include "core/loop/poller.h"
#include "core/loop/ring.h"

namespace farblk {

class Operation;

// A loop's io_uring, and the operations in it.
class OperationRing {
 public:
  explicit OperationRing(SystemLoop& loop);
  ~OperationRing();

  void submit_now();  // What was started, which would otherwise wait for the end of the turn.
  // For a request that the kernel does not let us cancel. It must have been lent no memory.
  void abandon(std::unique_ptr<Operation> operation);

  // For the loop.
  bool is_in_use() const { return in_kernel_ != 0 || !completed_.empty(); }
  bool has_work() const { return is_in_use() && (!completed_.empty() || ring_.has_backlog()); }
  void submit_and_report();

 private:
  friend Operation;
  io_uring_sqe* next_entry();
  void reap();
  void wait_for_cancellation(Operation& operation);

  Ring ring_;
  EdgeWatcher watcher_;
  std::size_t in_kernel_ = 0;
  List<Operation> completed_;
  std::vector<std::unique_ptr<Operation>> abandoned_;
};

// One reusable request. `done` gets its result, from the loop and never from start().
// Declare it after the memory that it lends: its destructor waits until the kernel lets go.
class Operation : public ListNode {
 public:
  Operation(OperationRing& ring, std::function<void(int result)> done)
      : ring_(ring), done_(std::move(done)) {}
  ~Operation() { cancel(); }

  // `prepare` fills in the io_uring_sqe* that it is given.
  template <class Prepare>
  void start(Prepare prepare) {
    FARBLK_CHECK(!is_active());
    io_uring_sqe* entry = ring_.next_entry();
    prepare(entry);
    io_uring_sqe_set_data(entry, this);
    in_kernel_ = true;
    ++ring_.in_kernel_;
  }
  bool is_active() const { return in_kernel_ || is_linked(); }
  void cancel();  // Ends it now, without calling `done`.

 private:
  friend OperationRing;
  OperationRing& ring_;
  std::function<void(int)> done_;
  bool in_kernel_ = false;
  int result_ = 0;
};

}  // namespace farblk
