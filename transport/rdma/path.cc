#include "transport/rdma/path.h"

#include "core/loop/worker.h"
#include "protocol/rtrs.h"

namespace farblk::rdma {
namespace {

constexpr std::uint32_t kSpareRequests = 16;
constexpr std::uint32_t kSendsPerResponse = 3;  // Data, invalidation and completion.

// Never destroyed, so that paths may end while the process exits. Null if it cannot start.
Worker* path_reaper() {
  try {
    static auto* const reaper = new Worker("rdma-reaper");
    return reaper;
  } catch (const std::exception&) {
    return nullptr;
  }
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

void Path::Retire::operator()(Path* path) const {
  std::unique_ptr<Path> retired(path);
  for (const CmId& id : path->ids) {
    if (id->qp != nullptr) rdma_disconnect(id.get());
  }
  for (QueuePair& connection : path->connections) connection.stop();
  path->socket.reset();
  if (!path->domain) return;
  if (Worker* reaper = path_reaper()) {
    reaper->loop().post([owned = retired.release()] { delete owned; });
  }
}

void Path::use_device(ibv_context* device) {
  if (device->device->transport_type == IBV_TRANSPORT_IWARP) {
    throw Error(EOPNOTSUPP, std::string("cannot use ") + ibv_get_device_name(device->device),
                "iWARP has no RDMA write with immediate data", "use InfiniBand, RoCE or tcp://");
  }
  path_reaper();  // Now, since there may be no descriptors left when it is needed.
  domain.reset(made(ibv_alloc_pd(device), "cannot create an RDMA protection domain"));
  completion_channel.reset(
      made(ibv_create_comp_channel(device), "cannot create an RDMA completion channel"));
  make_nonblocking(completion_channel->fd);
  outbox.emplace(domain.get(), kOutboxBuffers, rtrs::kMaxMessageBytes);
}

QueuePair& Path::add_connection(rdma_cm_id* id, QueueSizes sizes) {
  return connections.emplace_back(domain.get(), completion_channel.get(), id, sizes);
}

}  // namespace farblk::rdma
