// The I/O of a RemoteDisk: it cuts requests into slots, holds them while the export is not open,
// and knows whether any answered write is unflushed.
#pragma once

#include "block/completer.h"
#include "client/remote/block_client.h"
#include "core/pool.h"

namespace farblk {

// An export as the current session has it open.
struct RemoteDevice {
  std::uint32_t id = 0;
  bool is_kernel = false;
  std::uint32_t max_trim = kMaxRange;  // 0 if the server cannot trim.
};

class RemoteIo {
 public:
  // `device_lost` is called when the server says that it has closed the device.
  RemoteIo(BlockClient& client, bool inherits_unflushed_writes, std::function<void()> device_lost);

  void submit(Io& io);
  void start(const RemoteDevice& device);
  void hold() { mode_ = Mode::holding; }
  // Fails what waits, and all that comes until the next start() or hold().
  void refuse();
  void fail_waiting();
  void pump();

  bool has_unflushed_writes() const { return flushed_writes_ != answered_writes_; }
  void forget_unflushed_writes() { flushed_writes_ = answered_writes_; }

 private:
  enum class Mode : std::uint8_t { holding, running, refusing };

  // One Io. Linked while some of it has not been cut into pieces.
  struct Job : ListNode {
    Io* io = nullptr;
    std::uint64_t cut = 0;     // Bytes that are in pieces.
    std::uint32_t pieces = 0;  // That have not ended.
    bool flush_after = false;  // One sync at the end is cheaper than FUA on every piece.
    bool flushing = false;
    int error = 0;
  };

  // One slot's worth. Linked while it waits to be sent again.
  struct Piece : ListNode {
    Job* job = nullptr;
    std::uint64_t start = 0;  // Within the Io.
    std::uint32_t length = 0;
    std::uint64_t writes_covered = 0;     // For a flush.
    std::optional<TimePoint> first_lost;  // With a session.
  };

  bool writes_zeroes_by_hand(const Io& io) const;
  std::uint64_t longest_piece(const Io& io) const;
  std::optional<int> result_without_server(const Io& io) const;
  Piece& cut_piece(Job& job);
  Piece& take_unsent();
  void send(Piece& piece, Slot slot);
  void ask_for_extents(Piece& piece, const rnbd::IoMessage& message);
  void on_answer(Piece& piece, int status);
  // The Io that this has ended, with its error set; or null.
  Io* end_piece(Piece& piece, int error);
  Io* end_if_complete(Job& job);
  void finish_later(Io* io);

  BlockClient& client_;
  std::function<void()> device_lost_;
  Mode mode_ = Mode::holding;
  RemoteDevice device_;
  Buffer zeroes_;
  std::uint64_t answered_writes_, flushed_writes_ = 0;
  Pool<Job> jobs_;
  Pool<Piece> pieces_;
  List<Job> uncut_;
  List<Piece> unsent_;
  Completer completer_;
};

}  // namespace farblk
