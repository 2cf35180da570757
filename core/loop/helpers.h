// Threads for calls that may wait. Most code reaches them through an Offloader.
#pragma once

#include <functional>
#include <memory>

#include "core/list.h"

namespace farblk {

// A share of the process's helper threads, which start when they are needed and end when they are
// idle. Whatever can hang by itself, such as a volume or the state directory, has a share of its
// own, so that it uses up nobody else's. A share without jobs holds no thread. All calls may come
// from any thread.
class Helpers {
 public:
  // For the I/O path, which allocates nothing. The job may be reused once run() has begun.
  struct Job : ListNode {
    virtual void run() = 0;

   protected:
    ~Job() = default;
  };

  explicit Helpers(std::size_t most_threads);
  Helpers(const Helpers&) = delete;
  Helpers& operator=(const Helpers&) = delete;
  ~Helpers() = default;  // Waits for nothing: jobs that were submitted still run.

  // Jobs start in order. Both throw if no thread can be started and there is no spare one.
  void submit(Job& job);
  void submit(std::function<void()> work);

  // Sets one thread aside for shares that cannot start any. A shortage of tasks must not fail a
  // request, least of all a flush, whose failure would mean that data is lost.
  static void keep_spare_thread();

 private:
  struct Share;
  class Threads;
  std::shared_ptr<Share> share_;  // Shared with the threads, which may outlive this object.
};

}  // namespace farblk
