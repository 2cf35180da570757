// What a server's answer to an open means for a volume: wait, give up, or block. No I/O.
#pragma once

#include "client/remote/evidence.h"
#include "client/remote/remote_state.h"
#include "protocol/block_extensions.h"

namespace farblk {

struct OpenSituation {
  std::string export_name;
  const Evidence& evidence;
  std::uint32_t smallest_request = 1, max_io_size = 0;
  bool is_override = false, is_connected = false;
  bool has_patience = false;  // For a first open that is told to try again.
};

struct OpenVerdict {
  RemoteEvent event{};
  Error reason;
};

// Empty if the volume can use the disk as it is offered.
std::optional<OpenVerdict> objection_to(const OpenReply& reply, const OpenSituation& situation);

// How its errors begin, and the error with which it blocks.
std::string action_on(const std::string& export_name, const Evidence& evidence);
Error blocking_error(int code, const std::string& action, std::string_view why);

}  // namespace farblk
