// A session with a block server, shared by the disks that are open in it.
#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "block/disk.h"
#include "core/loop/event_loop.h"
#include "farblk/client.h"
#include "protocol/block_extensions.h"

namespace farblk {

class BlockClient {
 public:
  // A request of the largest size is rare, and has it to itself.
  static constexpr std::size_t kDefaultArenaSize = kMaxTransfer;

  // How a RemoteDisk follows the session.
  class Member : public ListNode {
   public:
    virtual void on_connected() = 0;
    virtual void on_session_lost() = 0;
    virtual void on_outage_expired() = 0;
    virtual void on_slot_available() = 0;
    // The size may have changed, or a notice or a call may have been lost with a path.
    virtual void on_stale() = 0;

   protected:
    ~Member() = default;
  };

  // `options.service` is filled in. Over RDMA, the arena is locked memory. Throws like Client.
  BlockClient(EventLoop& loop, ClientOptions options, std::function<void(const PathEvent&)> on_path,
              std::size_t arena_size = kDefaultArenaSize);

  Client& session() { return client_; }
  Arena& arena() { return arena_; }
  EventLoop& loop() { return loop_; }
  // Whether the server has the session, as far as we know. True during a mere outage.
  bool has_session() const { return has_session_; }
  bool is_past_outage_limit() const { return outage_expired_ && !client_.is_connected(); }

  bool has_waited_too_long(TimePoint since) const { return loop_.has_passed(outage_limit_, since); }

  // Once there is a session. The error is EOPNOTSUPP for a kernel server.
  using ListDone = std::function<void(int error, std::vector<ExportListing>)>;
  void list(ListDone done);

  void join(Member& member) { members_.push_back(member); }
  // After a failure, every member gets on_slot_available.
  std::optional<Slot> take_slot();
  // Sends a management message, ahead of all waiting I/O. It is a transport read of `reply_size`
  // bytes, or a write if that is 0. `done` never runs inside this call.
  using Reply = std::function<void(int error, ConstBytes reply)>;
  void call(ConstBytes message, std::size_t reply_size, Reply done);

 private:
  struct Call {
    std::vector<std::byte> message;
    std::size_t reply_size = 0;
    Reply done;
  };

  ClientEvents events(std::function<void(const PathEvent&)> on_path);
  void tell_members(void (Member::*event)());
  void on_connected();
  void share_slots();
  void start_call();
  void finish_call(int error);
  void fail_waiting_calls(int error);
  void list_from(std::vector<ExportListing> found, ListDone done);

  EventLoop& loop_;
  std::chrono::milliseconds outage_limit_;
  bool has_session_ = false;
  bool outage_expired_ = false;
  List<Member> members_;
  bool out_of_slots_ = false;
  std::deque<Call> calls_;
  std::optional<Call> running_call_;  // One at a time, since they share reply_buffer_.
  Task start_call_;
  Client client_;
  Buffer reply_buffer_, arena_buffer_;
  Arena arena_;
};

}  // namespace farblk
