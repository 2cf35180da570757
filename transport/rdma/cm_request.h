// A connect request that has reached an rdma:// listener, and the two ways to answer it.
#pragma once

#include "transport/rdma/fabric_options.h"
#include "transport/rdma/path.h"

namespace farblk::rdma {

struct CmRequest {
  // When the last of these goes, a helper thread rejects `id`, unless a path has taken it.
  using Pointer = std::shared_ptr<CmRequest>;
  static Pointer create(std::shared_ptr<rdma_event_channel> channel, rdma_cm_id* id);

  // Adds it to the path's connections. For a build step. If it throws, the client is told why.
  void accept(Path& path, const Limits& limits, const FabricOptions& options);

  std::shared_ptr<rdma_event_channel> listeners_channel;  // Which the id needs until it has moved.
  CmId id;
  std::uint8_t version = 0;  // Of the client's extensions.
  Refusal refusal{RefusalCode::out_of_resources, "the handshake was dropped"};
};

}  // namespace farblk::rdma
