#pragma once

#include <map>

#include "vhost/channel.h"
#include "vhost/queue.h"

namespace farblk::vhost {

// One connection of a peer: its messages, its guest's memory and its queues.
class Session {
 public:
  // `closed` runs from the loop when the connection has ended and the disk has none of its requests
  // left. The session may be destroyed from there.
  Session(UringLoop& loop, Fd socket, std::shared_ptr<GatedDisk> view, DiskDescription disk,
          std::string mapping_name, std::function<void()> closed);

  bool is_connected() const { return channel_.has_value(); }
  bool has_hung_up() const { return !channel_ || channel_->has_hung_up(); }
  // Called when the connection ends, with whether we ended it. Then the peer is likely to return.
  std::function<void(bool was_dropped)> on_disconnected;

  void resized(const Geometry& geometry);
  void finish();  // Answers the requests that it has taken, and then disconnects.
  void disconnect(
      bool was_dropped = true);  // At once. Unanswered requests stay marked as in flight.

 private:
  enum class Outcome : std::uint8_t { done, refused, replied, waiting };

  void advance();
  bool handle_messages();
  Outcome handle(Message& message);
  Outcome handle_for_ring(Message& message);
  Outcome set_features(std::uint64_t features);
  Outcome set_memory_table(const Message& message);
  Outcome set_ring_eventfd(Message& message);
  Outcome send_config(const Message& message);
  Outcome reply(ConstBytes payload, int file = -1);
  void acknowledge(bool has_worked);
  std::uint64_t offered_features() const;
  Queue& queue_at(std::uint32_t index);
  void announce_size();
  void fail(const Error& error);

  UringLoop& loop_;
  std::string mapping_name_;
  DiskDescription disk_;
  std::function<void()> closed_;
  std::uint64_t features_ = 0;
  std::optional<std::uint64_t> size_known_to_peer_;
  bool is_finishing_ = false;
  std::optional<Channel> channel_, back_channel_;
  std::optional<Message> current_;  // It stays here while it waits for requests to end.
  GuestMemory memory_;
  InflightArea inflight_;
  BlockRequests requests_;
  std::map<std::uint32_t, std::shared_ptr<Queue>> queues_;
  FdWatcher watcher_;
  Task advance_;
};

}  // namespace farblk::vhost
