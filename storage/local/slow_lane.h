#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/loop/event_loop.h"
#include "storage/local/blocking_file.h"

namespace farblk {

// Threads for one disk's blocking calls, started when first needed. io_uring cannot discard or
// seek, and its own threads are few and shared: one disk's trims would stall the others' writes.
class SlowLane {
 public:
  struct Job : ListNode {
    Io* io = nullptr;
    std::uint64_t progress = 0;
    EventLoop* loop = nullptr;
    // Runs on `loop`.
    virtual void finish(int error) = 0;

   protected:
    ~Job() = default;
  };

  explicit SlowLane(BlockingFile file);
  SlowLane(const SlowLane&) = delete;
  SlowLane& operator=(const SlowLane&) = delete;
  ~SlowLane();

  // Any thread.
  void submit(Job& job);
  bool is_idle() const { return open_jobs_.load(std::memory_order_relaxed) == 0; }

 private:
  void add_thread();
  void serve();
  void serve_whole(Job& job);

  BlockingFile file_;
  EventLoop& spare_;
  std::atomic<std::size_t> open_jobs_ = 0;
  std::mutex mutex_;
  std::condition_variable wakeup_;
  List<Job> queue_;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace farblk
