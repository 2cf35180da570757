// The I/O of one queue: it cuts requests into slots, holds them while the export is not open, ends
// them at their deadline, and counts the answered writes.
//
// A request gets its deadline when it is admitted. From then on it ends wherever it waits for the
// network or for a reopen. It goes on only while it waits for the disk itself, which may rightly
// take minutes, and then ends as soon as a path fails under it.
#pragma once

#include "block/completer.h"
#include "client/remote/block_client.h"
#include "client/remote/bulk_window.h"
#include "client/remote/outage_clock.h"
#include "client/remote/queue_account.h"
#include "core/pool.h"

namespace farblk {

class RemoteIo {
 public:
  struct Events {
    // The server says that it has closed the device, or the round has ended. Must be answered with
    // hold(), divert() or refuse().
    std::function<void()> device_closed;
    std::function<void()> outage_expired;
    // After divert(): a request that has to be carried out elsewhere, from its start.
    std::function<void(Io&, TimePoint deadline)> diverted;
    // Optional. It comes before the request ends.
    std::function<void(const Io&, int error)> disk_failed;
  };
  RemoteIo(BlockClient& client, BlockClient::Member& member, QueueAccount& account,
           std::size_t queue, Events events);

  // Only the application's own flush can tell it of an error that it is owed.
  enum class Sender : std::uint8_t { application, mapping, replay };
  // It may get an earlier deadline.
  void submit(Io& io, TimePoint deadline = TimePoint::max(), Sender sender = Sender::application);
  void start(const RemoteDevice& device, std::uint64_t round);
  void divert();            // Gives up each request as soon as no part of it is in flight.
  void divert_unstarted();  // Gives up only the requests of which no part has been sent.
  void hold();
  // The same, but while a path is up it is no outage: the requests wait as they do for a slow disk.
  void hold_for_replay();
  // Fails what waits, and all that comes until the next start() or hold().
  void refuse();
  void check_for_outage();  // After a path has come or gone.
  // When the network has held up the slots, so that those in line were not waiting for the disk.
  void fail_overdue_in_line() { fail_waiting(true); }
  bool is_past_outage_limit() const { return clock_.is_past_limit(); }
  std::string_view holdup(TimePoint since) const;  // See Disk.
  bool is_quiet() const { return in_flight_.empty(); }
  void pump();

 private:
  enum class Mode : std::uint8_t { holding, holding_for_replay, running, diverting, refusing };

  // One Io. Linked while some of it has not been cut into pieces.
  struct Job : ListNode {
    // Its place among the jobs that are not overdue.
    struct Deadline : ListNode {
      TimePoint at;
    };
    bool is_overdue() const { return !deadline.is_linked(); }

    Deadline deadline;
    Io* io = nullptr;
    Sender sender{};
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
    WriteLedger::FlushMark covered;  // For a flush.
    std::uint64_t opening = 0;       // The value of openings_ when it was sent.
    std::uint64_t round = 0;
    bool is_durable = false;  // Once it is answered.
    Slot slot;
    std::uint64_t call = 0;  // In place of the slot, for extents.
    std::optional<BulkWindow::Transfer> bulk;
  };

  bool writes_zeroes_by_hand(const Io& io) const;
  std::uint64_t longest_piece(const Io& io) const;
  Job* next_job();
  Piece& cut_piece(Job& job);
  Piece& take_unsent();
  void send(Piece& piece, Slot slot);
  void ask_for_extents(Piece& piece, const rnbd::IoMessage& message);
  void on_returned(const Piece& piece, int status);
  int settle_flush(const Piece& piece, int status);
  bool accept_success(const Piece& piece);
  void end_round_of(const Piece& piece);
  void on_answer(Piece& piece, int status);
  bool send_again_later(Piece& piece, int status);
  void on_deadline();
  void expire(const Piece& piece);
  void fail_waiting(bool only_overdue, int error = EIO);
  void end_uncut(int error, const std::function<bool(const Job&)>& is_meant);
  // The Io that this has ended, with its error set; or null.
  Io* end_piece(Piece& piece, int error);
  Io* end_if_complete(Job& job);
  void finish_later(Io* io);

  BlockClient& client_;
  BlockClient::Member& member_;
  QueueAccount& account_;
  std::size_t queue_;
  Events events_;
  Mode mode_ = Mode::holding;
  RemoteDevice device_;
  std::uint64_t openings_ = 0;  // Counts the calls of start().
  std::uint64_t round_ = 0;
  Buffer zeroes_;
  Pool<Job> jobs_;
  Pool<Piece> pieces_;
  List<Job> uncut_, uncut_bulk_;
  bool is_bulks_turn_ = false;
  BulkWindow bulk_window_;
  List<Piece> unsent_, in_flight_;
  List<Job::Deadline> deadlines_;  // Earliest first.
  OutageClock clock_;
  Timer next_deadline_, retry_bulk_;
  Completer completer_;
};

}  // namespace farblk
