#include "core/loop/operation.h"

#include <poll.h>

namespace farblk {

void Operation::cancel() {
  if (in_kernel_) ring_.wait_for_cancellation(*this);
  unlink();
}

// The first setup spares an interrupt per completion, and needs Linux 5.19.
OperationRing::OperationRing(SystemLoop& loop)
    : ring_({IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG, 0}),
      watcher_(loop, [](int) {}) {
  watcher_.watch(ring_.fd(), POLLIN);
}

OperationRing::~OperationRing() {
  for (const auto& operation : abandoned_)
    operation->in_kernel_ = false;  // They end with the ring.
}

void OperationRing::submit_now() {
  if (ring_.needs_entering()) ring_.enter();
}

void OperationRing::abandon(std::unique_ptr<Operation> operation) {
  std::erase_if(abandoned_, [](const auto& earlier) { return !earlier->in_kernel_; });
  operation->done_ = [](int) {};
  abandoned_.push_back(std::move(operation));
}

void OperationRing::submit_and_report() {
  submit_now();
  reap();
  // Only those reaped so far: a callback that fills the ring reaps more.
  List<Operation> due;
  due.splice(completed_);
  while (Operation* operation = due.pop_front()) operation->done_(operation->result_);
}

io_uring_sqe* OperationRing::next_entry() {
  for (;;) {
    if (io_uring_sqe* entry = io_uring_get_sqe(ring_.get())) return entry;
    ring_.enter();
    reap();
  }
}

void OperationRing::reap() {
  ring_.reap([this](void* data, int result) {
    auto* operation = static_cast<Operation*>(data);
    if (operation == nullptr) return;  // A cancellation's own result.
    --in_kernel_;
    operation->in_kernel_ = false;
    operation->result_ = result;
    completed_.push_back(*operation);
  });
}

void OperationRing::wait_for_cancellation(Operation& operation) {
  constexpr int kPauseMs = 10;
  reap();
  // Again and again, because a request that is just being retried can miss a cancellation.
  while (operation.in_kernel_) {
    io_uring_sqe* entry = next_entry();
    io_uring_prep_cancel(entry, &operation, 0);
    io_uring_sqe_set_data(entry, nullptr);
    ring_.enter();
    reap();
    pollfd completions{.fd = ring_.fd(), .events = POLLIN};
    if (operation.in_kernel_) poll(&completions, 1, kPauseMs);
    reap();
  }
}

}  // namespace farblk
