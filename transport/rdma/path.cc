#include "transport/rdma/path.h"

#include <poll.h>

#include "protocol/rtrs.h"
#include "transport/rdma/background.h"

namespace farblk::rdma {
namespace {

constexpr std::uint32_t kSpareRequests = 16;
constexpr std::uint32_t kSendsPerResponse = 3;  // Data, invalidation and completion.

void stop_path(Path& path) {
  for (const CmId& id : path.ids) {
    if (id->verbs != nullptr) rdma_disconnect(id.get());
    id->qp = nullptr;  // From here on, the library must not touch it.
  }
  for (QueuePair& connection : path.connections) connection.stop();
  path.socket.reset();
  path.stopped.set_value();
}

void await_disconnect(Path& path) {
  constexpr int kLongerThanAllResendsMilliseconds = 90'000;
  path.exposed.clear();
  pollfd channel{.fd = path.cm_channel->fd, .events = POLLIN};
  while (poll(&channel, 1, kLongerThanAllResendsMilliseconds) > 0) {
    const auto event = next_cm_event(path.cm_channel.get());
    if (!event || ends_connection(*event)) return;
  }
}

// Freeing is apart from stopping because it is far slower: Soft-RoCE waits for packets that are
// stuck in the network, and memory is unpinned page by page.
void free_path(Path* path) {
  in_background(Chore::free, [path] {
    if (path->must_disconnect_surely) await_disconnect(*path);
    delete path;
  });
}

}  // namespace

QueueSizes control_queue_sizes(std::uint32_t queue_depth) {
  // A kernel client opens and closes its devices here.
  return {.sends = 64, .receives = 16, .backlog = kSendsPerResponse * queue_depth + 256};
}

QueueSizes client_queue_sizes(std::uint32_t queue_depth) {
  return {.sends = 2 * queue_depth + kSpareRequests,
          .receives = queue_depth + kSpareRequests,
          .backlog = UINT16_MAX};
}

QueueSizes server_queue_sizes(std::uint32_t queue_depth) {
  const std::uint32_t sends = kSendsPerResponse * queue_depth + kSpareRequests;
  return {.sends = sends, .receives = queue_depth + kSpareRequests, .backlog = sends};
}

Path::Pointer Path::create() {
  const std::shared_ptr<Path> allocated(new Path, free_path);
  return {allocated.get(), [allocated](Path*) {
            in_background(Chore::stop, [allocated] { stop_path(*allocated); });
          }};
}

void Path::use_device(std::shared_ptr<Device> chosen, std::uint8_t port) {
  device = std::move(chosen);
  device->watch_port(port, alarm);
  domain.reset(made(ibv_alloc_pd(device->context()), "cannot create an RDMA protection domain"));
  completion_channel.reset(
      made(ibv_create_comp_channel(device->context()), "cannot create an RDMA completion channel"));
  make_nonblocking(completion_channel->fd);
  outbox.emplace(domain.get(), kOutboxBuffers, rtrs::kMaxMessageBytes);
}

const ExposedRegion& Path::expose(std::shared_ptr<const Region> memory) {
  return *exposed.emplace_back(std::make_unique<ExposedRegion>(domain.get(), std::move(memory)));
}

QueuePair& Path::add_connection(rdma_cm_id* id, QueueSizes sizes) {
  QueuePair& connection =
      connections.emplace_back(*device, domain.get(), completion_channel.get(), id, sizes);
  device->watch_queues(&connection, alarm);
  return connection;
}

}  // namespace farblk::rdma
