// The descriptions and logs that a host can read. None of these does I/O.
#pragma once

#include "core/net/socket.h"
#include "nvme/subsystem.h"
#include "nvme/wire.h"

namespace farblk::nvme {

using Page = std::vector<std::byte>;

inline constexpr std::uint32_t kVersion = 0x10400;

// `disk` is null for a discovery controller.
Page describe_controller(std::uint16_t id, const std::string& nqn,
                         const Namespace::Description* disk);
Page describe_namespace(const Namespace::Description& disk, const Geometry& geometry);
Page namespace_identifiers(const Namespace::Description& disk);
Page command_limits(const Geometry& geometry);
Page namespace_list(bool has_ours);

Page health_log(const Health& health, std::uint64_t logged_errors);
Page firmware_log();
Page effects_log();
// Asymmetric namespace access (ANA): which of its paths a host should use.
Page path_log(bool is_preferred, std::uint64_t changes, bool lists_namespaces);
Page discovery_log(std::span<const std::string> nqns, const SocketAddress& listener, bool has_tls);

}  // namespace farblk::nvme
