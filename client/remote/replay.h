// Sends a server the writes that it has lost, and then a flush. It has a line and buffers of its
// own, since the mapping's other requests wait for it and may hold the whole arena.
#pragma once

#include "client/remote/remote_io.h"

namespace farblk {

class Replay {
 public:
  struct Events {
    // After at most one of these three, it has stopped.
    std::function<void()> finished;
    std::function<void()> interrupted;      // By the network, or because the device was closed.
    std::function<void(int error)> failed;  // By the disk.
    std::function<void()> room_changed;     // See waits_for_room().
    std::function<void()> idle;             // The last request has ended.
  };
  Replay(BlockClient& client, BlockClient::Member& member, QueueAccount& account, Events events);

  void start(const RemoteDevice& device);  // After ReplayLog::begin_replay().
  void stop();
  bool is_idle() const { return in_flight_ == 0; }
  // The cut may have undone the allocation of blocks, which others have taken since.
  bool waits_for_room() const { return waits_for_room_; }
  std::uint64_t bytes_sent() const { return bytes_sent_; }
  RemoteIo& io() { return io_; }

 private:
  static constexpr std::size_t kDepth = 16;
  static constexpr std::size_t kBufferSize = 64 << 10;  // A multiple of every sector size.

  struct Request : Io {
    Replay* replay = nullptr;
    bool lacks_room = false;
  };

  void send_all();
  void send_next(Request& request);
  void send(Request& request);
  void send_again();
  void review_room();
  void flush_after_last();
  void on_done(Request& request);

  ReplayLog& log_;
  Events events_;
  Buffer buffers_;
  std::array<Request, kDepth> requests_;
  std::optional<RemoteDevice> next_device_;  // While an earlier attempt has requests out.
  bool is_running_ = false, waits_for_room_ = false;
  std::size_t in_flight_ = 0;
  std::uint64_t bytes_sent_ = 0;
  List<Io> without_room_;
  Timer send_again_;
  RemoteIo io_;
};

}  // namespace farblk
