// The threads and sessions of a mapping's queues beyond the first.
#pragma once

#include "block/filters/disk_meter.h"
#include "client/remote/further_queue.h"
#include "client/remote/uplink.h"
#include "core/loop/worker.h"
#include "core/net/tls_credentials.h"

namespace farblk {

// Belongs to the first queue's loop.
class QueueThreads {
 public:
  struct Info {
    std::string session_name;
    bool is_joined = false;
    std::uint64_t requests = 0;
  };

  // Each gets a session like `options`, with a suffix to its name and the paths of `uplink`.
  // Throws.
  QueueThreads(FirstQueue& first, Uplink& uplink, ClientOptions options,
               const std::shared_ptr<const TlsCredentials>& keys,
               const std::shared_ptr<DiskMeter>& meter);
  ~QueueThreads();

  std::vector<EventLoop*> loops() const;
  std::shared_ptr<Disk> disk_on(const EventLoop& loop) const;  // Any thread. Null for another loop.
  std::vector<Info> describe() const;

  void follow_paths();  // After an operator may have changed those of the first queue.
  // Returns when each thread has done what was posted to it so far.
  void catch_up();
  void close_sessions();

 private:
  struct Queue {
    explicit Queue(const std::string& thread_name) : worker(thread_name) {}
    ~Queue() { worker.stop(); }
    void use_paths(const std::vector<std::string>& uris, Policy policy) const;

    Worker worker;
    std::string session_name;
    std::unique_ptr<Uplink> uplink;
    std::shared_ptr<MeteredDisk> metered_disk;
    FurtherQueue* disk = nullptr;  // Inside it.
  };

  Uplink& uplink_;
  std::vector<std::string> paths_;
  Policy policy_;
  std::vector<std::unique_ptr<Queue>> queues_;
};

}  // namespace farblk
