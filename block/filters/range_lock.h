// Keeps other changes to a disk out of the blocks that one request reads, modifies and writes back.
// Shared by all threads.
#pragma once

#include <mutex>

#include "core/loop/event_loop.h"

namespace farblk {

class RangeLock {
 public:
  struct Holder : ListNode {
    std::uint64_t begin = 0, end = 0;
    // Requests that only write whole blocks need not wait for each other.
    bool is_exclusive = false;
    EventLoop* loop = nullptr;
    virtual void on_granted() = 0;  // Runs on `loop`.

   protected:
    ~Holder() = default;

   private:
    friend class RangeLock;
    bool waits_ = false;
  };

  // First come, first served. If it returns false, on_granted() follows.
  bool acquire(Holder& holder);
  void release(Holder& holder);

 private:
  bool must_wait(const Holder& holder);

  std::mutex mutex_;
  List<Holder> line_;  // Those that hold and those that wait, oldest first.
  std::size_t exclusive_count_ = 0, waiting_count_ = 0;
};

}  // namespace farblk
