// What an RDMA address says about the fabric: ?tos=, ?ack-timeout=, ?mtu=, ?sl= and ?pkey=.
#pragma once

#include <optional>

#include "core/loop/event_loop.h"
#include "core/net/uri.h"
#include "protocol/verbs_exchange.h"

namespace farblk::rdma {

struct FabricOptions {
  static FabricOptions of(const Uri& uri);  // Throws for a bad value.

  // `traffic`, with what is set here in place of what it has.
  verbs_exchange::Traffic applied_to(verbs_exchange::Traffic traffic) const;

  std::optional<std::uint8_t> tos, service_level;
  std::optional<std::uint8_t> ack_timeout;  // A code: see time_of_ack_timeout().
  std::optional<std::uint16_t> partition_key;
  std::optional<std::uint32_t> mtu;  // In bytes.
};

// How long an adapter waits before it sends a packet again.
Duration time_of_ack_timeout(std::uint8_t code);
// The shortest with which the adapter goes on trying for the whole of `path_timeout`.
std::uint8_t ack_timeout_for(Duration path_timeout);

}  // namespace farblk::rdma
