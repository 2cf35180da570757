// Carries requests to an NBD server from one worker's loop. It reconnects by itself, but goes on
// only if the server cannot have lost or changed any data.
#pragma once

#include <mutex>

#include "core/loop/offload.h"
#include "core/loop/system_loop.h"
#include "storage/nbd/upstream_connection.h"

namespace farblk {

// All calls belong on its loop unless they say otherwise.
class UpstreamLink {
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
  UpstreamLink(SystemLoop& loop, std::string uri, std::shared_ptr<UpstreamConnection> connection,
               Duration outage_limit);
  void start() { pump_.schedule(); }

  void submit(Request& request);
  void clear_fault();  // Throws if requests could only fail.

  // These four on any thread.
  SystemLoop& loop() const { return loop_; }
  Geometry geometry() const;
  std::string fault() const;
  bool is_connected() const { return is_connected_; }

 private:
  // A small read, by which a server that is merely slow shows that it is still there.
  struct Ping final : Request {
    void finish(int /*error*/) override {}
    Io read;
    std::vector<std::byte> buffer;
  };

  void pump();
  void send(Request& request);
  void on_ready(int events);
  void take_answers();
  void complete(Request& request);
  void check_silence();
  void give_up_on_server();
  void await_end_of_old_connection();
  void lose_connection();
  void reconnect();
  void adopt(std::shared_ptr<UpstreamConnection> connection);
  void set_fault(std::string why);
  void answer_without_server();
  static int on_answer(void* context, int* error);
  static int on_extents(void* context, const char* name, std::uint64_t offset,
                        std::uint32_t* entries, std::size_t count, int* error);

  SystemLoop& loop_;
  std::string uri_;
  Duration outage_limit_;
  Geometry geometry_;  // But for the size.
  std::atomic<std::uint64_t> size_;
  std::atomic<bool> is_connected_ = true;
  mutable std::mutex fault_mutex_;
  std::string fault_;  // Written on the loop, under the mutex.
  bool outage_expired_ = false;
  std::uint64_t writes_answered_ = 0, writes_flushed_ = 0;
  List<Request> waiting_, sent_, answered_;
  Ping ping_;
  TimePoint last_heard_;
  std::shared_ptr<UpstreamConnection> connection_;  // Null during an outage.
  Fd old_socket_;  // Of a connection that we gave up while the server had writes.
  FdWatcher watcher_, old_socket_watcher_;
  Task pump_;
  Timer silence_check_, reconnect_later_, outage_timer_;
  Offloader connector_;  // libnbd blocks while it looks up a name or reads keys.
};

}  // namespace farblk
