// The threads and sessions of a volume's queues beyond the first.
#pragma once

#include "client/remote/further_queue.h"
#include "client/remote/uplink.h"

namespace farblk {

struct QueueInfo {
  std::string session_name;
  bool is_joined = false;
  std::uint64_t requests = 0;
};

// Belongs to the first queue's loop.
class FurtherQueues {
 public:
  // Each gets a session of its own, with the paths of `uplink`. Throws.
  FurtherQueues(FirstQueue& first, Uplink& uplink, const RemoteOptions& options);
  ~FurtherQueues();

  std::vector<EventLoop*> loops() const;
  std::shared_ptr<Disk> queue_on(
      const EventLoop& loop) const;  // Any thread. Null for another loop.
  std::vector<QueueInfo> describe() const;

  void follow_paths();  // After an operator may have changed those of the first queue.
  // Returns when each thread has done what was posted to it so far.
  void catch_up();
  void close_sessions();

 private:
  struct Queue {
    ~Queue() { thread->stop(); }
    void use_paths(const std::vector<std::string>& uris, Policy policy) const;

    std::unique_ptr<QueueThread> thread;
    std::string session_name;
    std::unique_ptr<Uplink> uplink;
    std::shared_ptr<FurtherQueue> disk;
  };

  Uplink& uplink_;
  std::vector<std::string> paths_;
  Policy policy_;
  std::vector<std::unique_ptr<Queue>> queues_;
};

}  // namespace farblk
