// Everything that one path holds in the adapter and the kernel. It shares nothing with other paths,
// so a peer's keys reach only its own memory; and it belongs to no loop, so it can go to a worker.
#pragma once

#include <deque>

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
struct Path {
  // Stops all queue pairs and tells the peer at once, then frees the rest in the background:
  // Soft-RoCE waits for packets that are stuck in the network, and unpinning memory is slow.
  struct Retire {
    void operator()(Path* path) const;
  };
  using Pointer = std::unique_ptr<Path, Retire>;
  static Pointer create() { return Pointer(new Path); }

  void use_device(ibv_context* device);
  QueuePair& add_connection(rdma_cm_id* id, QueueSizes sizes);

  std::optional<Reservation> reservation;
  CmChannel cm_channel;  // rdma:// learns of a disconnect from this,
  Fd socket;             // and verbs:// from this.
  Owned<ibv_context, ibv_close_device> own_device;
  std::vector<CmId> ids;
  Owned<ibv_pd, ibv_dealloc_pd> domain;
  Owned<ibv_comp_channel, ibv_destroy_comp_channel> completion_channel;
  std::vector<Registration> registrations;
  std::optional<BufferArray> outbox;
  std::optional<BufferArray> per_slot;  // A client's trailers, or a server's response notes.
  std::deque<QueuePair> connections;
};

}  // namespace farblk::rdma
