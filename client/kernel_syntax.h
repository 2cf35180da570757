// The words and formats of Linux's rnbd_client and rtrs_client. No I/O.
#pragma once

#include "client/mapping/mapping.h"

namespace farblk {

// Takes a policy's name, its two letters or its number. Throws.
Policy parse_policy(std::string_view text);
std::string describe_policy(Policy policy);  // "min-inflight (MI: 1)".
std::string_view access_mode_name(AccessMode mode);
AccessMode parse_access_mode(std::string_view text);  // Throws.

std::uint32_t parse_queue_count(const std::string& text);
std::size_t parse_replay_memory(const std::string& text);
std::chrono::milliseconds parse_idle_flush(const std::string& text);
mode_t parse_socket_mode(std::string_view text);  // Throws.
// Throws unless `name` is one that both farblkd and Linux accept.
void check_session_name(std::string_view name);
// A path in the kernel's form gets `port`; a URI has its own. Throws.
std::string parse_path(std::string_view text, std::uint16_t port);
// A line for map_device. What it does not set in the session comes from `defaults`. Throws.
MappingOptions parse_map_device(std::string_view line, const ClientOptions& defaults);

}  // namespace farblk
