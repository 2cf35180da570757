#pragma once

#include <liburing.h>

#include <initializer_list>

namespace farblk {

// Owns an io_uring.
class Ring {
 public:
  // It gets the first of `setups`, each a set of flags, that this kernel knows. Throws an Error
  // that tells how to get io_uring working.
  explicit Ring(std::initializer_list<unsigned> setups);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { io_uring_queue_exit(&ring_); }

  io_uring* get() { return &ring_; }
  int fd() const { return ring_.ring_fd; }
  // Requests that were not submitted, or completions that found no room.
  bool has_backlog() const {
    return io_uring_sq_ready(&ring_) > 0 || has_flag(IORING_SQ_CQ_OVERFLOW);
  }
  // Whether it has that, or completions that are posted only by enter(). The kernel may go on
  // saying so of the last of them, until another one comes.
  bool needs_entering() const { return has_backlog() || has_flag(IORING_SQ_TASKRUN); }
  void enter();  // Waits for no completion.

  // Gives `take` the data and the result of each completion.
  template <class Take>
  void reap(Take take) {
    unsigned head = 0;
    unsigned count = 0;
    io_uring_cqe* completion = nullptr;
    io_uring_for_each_cqe(&ring_, head, completion) {
      ++count;
      take(io_uring_cqe_get_data(completion), completion->res);
    }
    io_uring_cq_advance(&ring_, count);
  }

 private:
  bool has_flag(unsigned flag) const { return (IO_URING_READ_ONCE(*ring_.sq.kflags) & flag) != 0; }

  io_uring ring_{};
};

}  // namespace farblk
