// Runs a Path on a loop: reaps its completions, posts each turn's work together, answers
// heartbeats and carries messages. Both ends of both kinds of link use it.
#pragma once

#include <deque>

#include "core/loop/uring_loop.h"
#include "transport/rdma/path.h"

namespace farblk::rdma {

class Endpoint {
 public:
  // Called from the loop. A handler may close() the endpoint, or fail it by throwing an Error.
  class Handler {
   public:
    // Other than a heartbeat. `note` is what came with it in a SEND.
    virtual void on_immediate(QueuePair& from, std::uint32_t value, ConstBytes note);
    virtual void on_message(ConstBytes message);
    virtual void on_heartbeat_answered() {}
    virtual void on_cm_event(const CmEvent& event);
    virtual void on_failed(const Error& error) = 0;  // The endpoint has closed itself.

   protected:
    ~Handler() = default;
  };

  Endpoint(UringLoop& loop, Path::Pointer path, LinkInfo info, Handler& handler);

  bool is_open() const { return path_ != nullptr; }
  Path& path() const { return *path_; }
  LinkInfo& info() { return info_; }
  const LinkInfo& info() const { return info_; }
  // Takes notice of the channels and connections that the path has gained.
  void refresh();
  // For a peer whose queue pairs may not be ready yet.
  void hold_sends_until_first_arrival() { is_holding_ = true; }

  // These do nothing once it is closed.
  void send(QueuePair& connection, const Send& work);
  void send_heartbeat();
  bool send_message(std::vector<std::byte> message);  // False if too many are queued.
  bool send_control(ConstBytes message);

  // Runs `step`, and fails the endpoint if that throws. Only from the loop.
  template <class Step>
  void guard(Step step) {
    try {
      if (is_open()) step();
    } catch (const Error& error) {
      fail(error);
    }
  }
  // Closes now, and tells the handler from the loop.
  void fail_later(const Error& error);
  void close() { release(); }
  // Closes the endpoint but not the path.
  Path::Pointer release();

 private:
  void fail(const Error& error);
  void on_cm_ready();
  void on_socket_ready();
  void on_completion_event();
  void start_polling(QueuePair& connection);
  void poll_all();
  bool poll(QueuePair& connection);
  void dispatch(QueuePair& connection, const ibv_wc& completion);
  void schedule_flush(QueuePair& connection);
  void fill_outbox();
  void flush();

  Path::Pointer path_;
  LinkInfo info_;
  Handler& handler_;
  bool is_holding_ = false;
  std::optional<Error> failure_;

  std::vector<QueuePair*> polled_;  // Those that will raise no event until asked again.
  std::vector<QueuePair*> to_flush_;
  std::deque<std::vector<std::byte>> messages_;
  std::array<std::uint64_t, kOutboxBuffers> outbox_sends_{};  // The send that last used each.

  Task flush_, report_failure_;
  Operation next_turn_;
  FdWatcher cm_watcher_, socket_watcher_, completion_watcher_;
};

}  // namespace farblk::rdma
