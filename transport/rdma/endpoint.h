// Runs a Path on a loop: reaps its completions, posts each turn's work together, answers
// heartbeats and carries messages. Both ends of both kinds of link use it.
#pragma once

#include <deque>

#include "core/loop/lifeline.h"
#include "core/loop/offload.h"
#include "core/loop/system_loop.h"
#include "transport/rdma/background.h"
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
    // Just before the endpoint fails with what a build step threw. The path is still there.
    virtual void on_build_failed(const Error& /*error*/) {}
    virtual void on_failed(const Error& error) = 0;  // The endpoint has closed itself.

   protected:
    ~Handler() = default;
  };

  Endpoint(SystemLoop& loop, Path::Pointer path, LinkInfo info, Handler& handler,
           Chore steps = Chore::build);
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  ~Endpoint() { close(); }

  bool is_open() const { return path_ != nullptr; }
  // Only from a handler or the `next` of a build step, or once the building is over.
  Path& path() const { return *path_; }
  const Path::Pointer& shared_path() const { return path_; }
  LinkInfo& info() { return info_; }
  const LinkInfo& info() const { return info_; }
  // Of those that asked for a completion. It can still be read once the endpoint is closed.
  std::uint64_t acknowledged_sends() const { return acknowledged_sends_; }
  // Takes notice of the channels and connections that the path has gained.
  void refresh();

  // Runs `work` on a helper thread, which has the path to itself meanwhile, and then `next` on the
  // loop, with the result if there is one. Steps run in order. `work` may outlive the endpoint, so
  // it must own all else that it touches.
  template <class Work, class Next>
  void build(Work work, Next next) {
    using Result = std::invoke_result_t<Work, Path&>;
    if constexpr (std::is_void_v<Result>) {
      add_step({std::move(work), std::move(next)});
    } else {
      const auto result = std::make_shared<Result>();
      add_step({[result, work = std::move(work)](Path& path) { *result = work(path); },
                [result, next = std::move(next)] { next(*result); }});
    }
  }
  bool is_building() const { return !steps_.empty(); }
  // All its connections are made, so reading a CM event can no longer wait for the adapter.
  void set_established() { is_established_ = true; }
  // For a peer whose queue pairs may not be ready yet.
  void hold_sends_until_first_arrival() { is_holding_ = true; }

  // These do nothing once it is closed.
  void send(QueuePair& connection, const Send& work);
  void send_heartbeat();                              // Nor this while it is building.
  bool send_message(std::vector<std::byte> message);  // False if too many are queued.
  void send_ahead_of_messages(std::vector<std::byte> message);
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
  struct BuildStep {
    std::function<void(Path&)> work;
    std::function<void()> next;
  };

  void add_step(BuildStep step);
  void start_step();
  void finish_step(const Error* error);
  void stop_watching();
  void fail(const Error& error);
  void check_alarm();
  void on_cm_ready();
  void on_cm_event(const std::optional<CmEvent>& event);
  void on_device_ready();
  void on_socket_ready();
  void on_completion_event();
  void start_polling(QueuePair& connection);
  void poll_all();
  bool poll(QueuePair& connection);
  void dispatch(QueuePair& connection, const ibv_wc& completion);
  void answer_heartbeat(std::uint32_t value);
  void schedule_flush(QueuePair& connection);
  void fill_outbox();
  void flush();

  Path::Pointer path_;
  LinkInfo info_;
  Handler& handler_;
  bool is_holding_ = false, is_established_ = false;
  std::optional<Error> failure_;
  std::deque<BuildStep> steps_;
  std::size_t connections_seen_ = 0;
  std::uint64_t acknowledged_sends_ = 0;

  std::vector<QueuePair*> polled_;  // Those that will raise no event until asked again.
  std::vector<QueuePair*> to_flush_;
  std::deque<std::vector<std::byte>> messages_;
  std::array<std::uint64_t, kOutboxBuffers> outbox_sends_{};  // The send that last used each.

  Lifeline lifeline_;
  Offloader builder_;
  Task start_step_, flush_, report_failure_;
  Timer next_turn_;
  FdWatcher cm_watcher_, socket_watcher_, device_watcher_, completion_watcher_;
};

}  // namespace farblk::rdma
