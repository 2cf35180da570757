// What the kernel knows about the other end of a TCP connection within this machine.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "farblk/types.h"

namespace farblk {

// Who has made the socket at the other end. Peer::kUnknownUser if that is on another machine or in
// another network namespace, or has been closed, and in any doubt. It does not block.
std::uint32_t user_of_peer(int socket);
bool is_root_or_own_user(std::uint32_t user);
// Whether a connection between these two addresses stays within the machine.
bool is_within_machine(const std::string& local_address, const std::string& peer_address);
Peer peer_of(int socket);  // With all that the socket tells.
// Those who have a connection to this port on loopback. May block.
std::vector<std::uint32_t> users_connected_to(std::uint16_t port);

}  // namespace farblk
