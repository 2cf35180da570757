// A session with a block server, shared by the disks that are open in it.
#pragma once

#include <functional>
#include <list>
#include <string>
#include <vector>

#include "client/remote/server_dialect.h"
#include "client/remote/session_arena.h"
#include "core/loop/event_loop.h"
#include "farblk/client.h"

namespace farblk {

class BlockClient {
 public:
  // A request of the largest size is rare, and has it to itself.
  static constexpr std::size_t kDefaultArenaSize = kMaxTransfer;

  // How a FirstQueue follows the session.
  class Member : public ListNode {
   public:
    virtual void on_connected() = 0;
    virtual void on_session_lost() = 0;
    virtual void on_slot_available() = 0;
    virtual void on_requests_stranded() = 0;  // A path has failed under some, whoever's they are.
    // A path has come or gone, or the server has news. The disk's size may have changed.
    virtual void on_news() = 0;
    virtual void on_throttled(std::uint32_t /*device*/) {}  // By its export's limits, just now.
    virtual bool is_served() const {
      return false;
    }  // So that it would lose by a change of server.

   protected:
    ~Member() = default;

   private:
    friend class BlockClient;
    std::uint32_t slots_held_ = 0;
  };

  // `options.service` is filled in. Over RDMA, the arena is locked memory. Throws like Client.
  BlockClient(EventLoop& loop, ClientOptions options, std::function<void(const PathEvent&)> on_path,
              std::size_t arena_size = kDefaultArenaSize);

  Client& session() { return client_; }
  Arena& arena() { return arena_.get(); }
  SessionArena make_arena(std::size_t size);  // A further one.
  bool has_members() const { return !members_.empty() || !untold_.empty(); }
  EventLoop& loop() { return loop_; }
  // Whether the server has the session, as far as we know. True during a mere outage.
  bool has_session() const { return has_session_; }
  bool has_lost_a_path_since(TimePoint time) const { return last_path_loss_ >= time; }
  const ServerDialect& dialect() const { return ServerDialect::of(client_.peer()); }
  std::chrono::milliseconds outage_limit() const { return outage_limit_; }
  std::chrono::milliseconds path_timeout() const { return path_timeout_; }

  // Once there is a session. The error is EOPNOTSUPP for a kernel server.
  using ListDone = std::function<void(int error, std::vector<ExportListing>)>;
  void list(ListDone done) { list_from({}, std::move(done)); }

  // For a member that this server has put off. It does nothing while another one is served.
  void try_another_server();

  void join(Member& member) { members_.push_back(member); }
  // After a failure, every member gets on_slot_available. Call on_slot_freed for each success.
  std::optional<Slot> take_slot(Member& member);
  void on_slot_freed(Member& member);

  // Sends a question ahead of all waiting I/O. Those about one export go one at a time and in
  // order; one with an empty `export_name` goes before all later ones. `done` never runs inside
  // this call. Returns a number for expire_call().
  using Reply = std::function<void(int error, ConstBytes reply)>;
  std::uint64_t call(const std::string& export_name, Question question, Reply done);
  void expire_call(std::uint64_t number);  // See Client::expire.

 private:
  struct Call {
    std::uint64_t number = 0;
    std::string export_name;
    Question question;
    Reply done;
    std::optional<Slot> slot;  // Once it runs.
    Bytes reply_buffer;
    bool is_overdue = false;
  };
  using CallRef = std::list<Call>::iterator;

  ClientEvents events(std::function<void(const PathEvent&)> on_path);
  void tell_members(const std::function<void(Member&)>& event);
  void on_connected();
  void on_session_lost();
  bool exceeds_share(const Member& member);
  std::optional<Slot> take_any_slot();
  void share_slots();
  void start_calls();
  bool start_call(CallRef call);
  void finish_call(CallRef call, int error);
  void list_from(std::vector<ExportListing> found, ListDone done);

  EventLoop& loop_;
  std::chrono::milliseconds outage_limit_, path_timeout_;
  bool has_session_ = false, has_had_rdma_ = false;
  TimePoint last_path_loss_, last_change_of_server_;
  List<Member> members_;
  List<Member> untold_;  // The members that tell_members() has yet to reach.
  bool out_of_slots_ = false, out_of_shares_ = false;
  std::list<Call> calls_;
  std::uint64_t calls_made_ = 0;
  Task start_calls_, share_slots_;
  Client client_;
  Buffer reply_buffer_;
  Arena replies_;
  SessionArena arena_;
};

}  // namespace farblk
