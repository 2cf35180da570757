// The I/O of a RemoteDisk: it cuts requests into slots, holds them while the export is not open,
// ends them at their deadline, and knows whether any answered write is unflushed.
//
// A request gets its deadline when it is admitted. From then on it ends wherever it waits for the
// network or for a reopen. It goes on only while it waits for the disk itself, which may rightly
// take minutes, and then ends as soon as a path fails under it.
#pragma once

#include "block/completer.h"
#include "client/remote/block_client.h"
#include "client/remote/outage_clock.h"
#include "core/pool.h"

namespace farblk {

class RemoteIo {
 public:
  struct Events {
    // The server says that it has closed the device. Must be answered with hold() or refuse().
    std::function<void()> device_closed;
    std::function<void()> outage_expired;
  };
  RemoteIo(BlockClient& client, BlockClient::Member& member, bool inherits_unflushed_writes,
           Events events);

  void submit(Io& io);
  void start(const RemoteDevice& device);
  void hold();
  // Fails what waits, and all that comes until the next start() or hold().
  void refuse();
  void check_for_outage();  // After a path has come or gone.
  bool is_past_outage_limit() const { return clock_.is_past_limit(); }
  void pump();

  bool has_unflushed_writes() const { return flushed_writes_ != answered_writes_; }
  void forget_unflushed_writes() { flushed_writes_ = answered_writes_; }

 private:
  enum class Mode : std::uint8_t { holding, running, refusing };

  // One Io. Linked while some of it has not been cut into pieces.
  struct Job : ListNode {
    // Its place among the jobs that are not overdue.
    struct Deadline : ListNode {
      TimePoint at;
    };
    bool is_overdue() const { return !deadline.is_linked(); }

    Deadline deadline;
    Io* io = nullptr;
    std::uint64_t cut = 0;     // Bytes that are in pieces.
    std::uint32_t pieces = 0;  // That have not ended.
    bool flush_after = false;  // One sync at the end is cheaper than FUA on every piece.
    bool flushing = false;
    int error = 0;
  };

  // One slot's worth. Linked while it is in flight, or waits to be sent again.
  struct Piece : ListNode {
    Job* job = nullptr;
    std::uint64_t start = 0;  // Within the Io.
    std::uint32_t length = 0;
    std::uint64_t writes_covered = 0;  // For a flush.
    std::uint64_t opening = 0;         // The value of openings_ when it was sent.
    Slot slot;
    std::uint64_t call = 0;  // In place of the slot, for extents.
  };

  bool writes_zeroes_by_hand(const Io& io) const;
  std::uint64_t longest_piece(const Io& io) const;
  Piece& cut_piece(Job& job);
  Piece& take_unsent();
  void send(Piece& piece, Slot slot);
  void ask_for_extents(Piece& piece, const rnbd::IoMessage& message);
  void on_answer(Piece& piece, int status);
  bool send_again_later(Piece& piece, int status);
  void on_deadline();
  void expire(const Piece& piece);
  void fail_waiting(bool only_overdue);
  // The Io that this has ended, with its error set; or null.
  Io* end_piece(Piece& piece, int error);
  Io* end_if_complete(Job& job);
  void finish_later(Io* io);

  BlockClient& client_;
  BlockClient::Member& member_;
  Events events_;
  Mode mode_ = Mode::holding;
  RemoteDevice device_;
  std::uint64_t openings_ = 0;  // Counts the calls of start().
  Buffer zeroes_;
  std::uint64_t answered_writes_, flushed_writes_ = 0;
  Pool<Job> jobs_;
  Pool<Piece> pieces_;
  List<Job> uncut_;
  List<Piece> unsent_, in_flight_;
  List<Job::Deadline> deadlines_;  // Earliest first.
  OutageClock clock_;
  Timer next_deadline_;
  Completer completer_;
};

}  // namespace farblk
