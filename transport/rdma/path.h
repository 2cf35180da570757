// Everything that one path holds in the adapter and the kernel. It shares nothing with other paths,
// so a peer's keys reach only its own memory; and it belongs to no loop, so it can go to a worker.
#pragma once

#include <deque>
#include <future>

#include "transport/rdma/cm.h"
#include "transport/rdma/queue_pair.h"

namespace farblk::rdma {

// Connection 0 carries the handshake, heartbeats and control messages. A farblk client has one
// more, for its requests.
inline constexpr std::uint16_t kClientConnections = 2;
inline constexpr std::size_t kOutboxBuffers = 4;

QueueSizes control_queue_sizes(std::uint32_t queue_depth);
QueueSizes client_queue_sizes(std::uint32_t queue_depth);
QueueSizes server_queue_sizes(std::uint32_t queue_depth);

// Members are destroyed from the last to the first, which is the order that the library demands.
struct Path : std::enable_shared_from_this<Path> {
  // When the last of these goes, helper threads stop all queue pairs, tell the peer and free the
  // rest.
  using Pointer = std::shared_ptr<Path>;
  static Pointer create();
  // Unlike a Pointer, this lets the path be stopped, and only keeps it from being freed.
  std::shared_ptr<const void> keep_allocated() const { return shared_from_this(); }

  void use_device(std::shared_ptr<Device> chosen, std::uint8_t port);
  QueuePair& add_connection(rdma_cm_id* id, QueueSizes sizes);
  const ExposedRegion& expose(std::shared_ptr<const Region> memory);

  const std::shared_ptr<Alarm> alarm = std::make_shared<Alarm>();
  std::promise<void> stopped;  // Kept once the adapter has let go of all memory.
  // The peer would never notice a lost disconnect, so the ids must stay to send it again.
  bool must_disconnect_surely = false;
  std::optional<Reservation> reservation;
  CmChannel cm_channel;  // rdma:// learns of a disconnect from this,
  Fd socket;             // and verbs:// from this.
  std::vector<CmId> ids;
  std::shared_ptr<Device> device;
  Owned<ibv_pd, ibv_dealloc_pd> domain;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> completion_channel;
  std::vector<std::unique_ptr<ExposedRegion>> exposed;  // A client's buffers, or a server's slots.
  std::optional<BufferArray> outbox;
  std::optional<BufferArray> per_slot;  // A client's trailers, or a server's response notes.
  std::deque<QueuePair> connections;
};

}  // namespace farblk::rdma
