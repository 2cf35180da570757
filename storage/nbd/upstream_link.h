// Carries requests to an NBD server from one worker's loop, and reconnects as promise 4 allows.
#pragma once

#include <mutex>
#include <thread>

#include "core/loop/uring_loop.h"
#include "storage/nbd/upstream_connection.h"

namespace farblk {

// All calls belong on its loop unless they say otherwise.
class UpstreamLink : public std::enable_shared_from_this<UpstreamLink> {
 public:
  struct Request : ListNode {
    Io* io = nullptr;
    // Runs on the link's loop, never inside submit().
    virtual void finish(int error) = 0;

   protected:
    ~Request() = default;

   private:
    friend class UpstreamLink;
    UpstreamLink* link_ = nullptr;
    std::uint64_t progress_ = 0, command_length_ = 0;
    std::uint64_t writes_before_ = 0;  // What a flush covers.
    std::size_t extent_count_ = 0;
    int error_ = 0;
  };

  // Any thread; then call start().
  UpstreamLink(UringLoop& loop, std::string uri, std::shared_ptr<UpstreamConnection> connection,
               Duration outage_limit);
  void start() { pump_.schedule(); }

  void submit(Request& request);
  void clear_fault();  // Throws if requests could only fail.

  // These three on any thread.
  UringLoop& loop() const { return loop_; }
  Geometry geometry() const;
  std::string fault() const;

 private:
  void pump();
  void send(Request& request);
  void on_ready(int events);
  void take_answers();
  void complete(Request& request);
  void lose_connection();
  void reconnect();
  void adopt(std::shared_ptr<UpstreamConnection> connection);
  void set_fault(std::string why);
  void answer_without_server();
  static int on_answer(void* context, int* error);
  static int on_extents(void* context, const char* name, std::uint64_t offset,
                        std::uint32_t* entries, std::size_t count, int* error);

  UringLoop& loop_;
  std::string uri_;
  Duration outage_limit_;
  Geometry geometry_;  // But for the size.
  std::atomic<std::uint64_t> size_;
  mutable std::mutex fault_mutex_;
  std::string fault_;  // Written on the loop, under the mutex.
  bool outage_expired_ = false;
  std::uint64_t writes_answered_ = 0, writes_flushed_ = 0;
  List<Request> waiting_, sent_, answered_;
  std::shared_ptr<UpstreamConnection> connection_;  // Null during an outage.
  FdWatcher watcher_;
  Task pump_;
  Timer reconnect_later_, outage_timer_;
  std::jthread connector_;  // Because libnbd blocks while it looks up a name.
};

}  // namespace farblk
