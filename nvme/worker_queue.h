#pragma once

#include "nvme/io_queue.h"

namespace farblk::nvme {

// An IoQueue on its worker, as the server's loop holds it.
class WorkerQueue : public std::enable_shared_from_this<WorkerQueue> {
 public:
  explicit WorkerQueue(SystemLoop& worker) : worker_(worker) {}

  // Fills in the view. `setup.ended` is called on the worker, after the view has been dropped.
  void start(IoQueue::Setup setup, std::shared_ptr<Namespace> disk);
  void close();
  const EventLoop& worker() const { return worker_; }

 private:
  SystemLoop& worker_;
  std::unique_ptr<IoQueue> queue_;  // Only the worker touches it.
};

}  // namespace farblk::nvme
