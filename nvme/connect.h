// What a host says in the Connect command with which each queue begins.
#pragma once

#include <chrono>
#include <string>
#include <variant>

#include "nvme/wire.h"

namespace farblk::nvme {

struct Connect {
  std::uint16_t command_id = 0, queue = 0, size = 0, controller = kAnyController;
  bool has_flow_control = true;
  std::chrono::milliseconds keep_alive{};  // Zero if the host sends none.
  Uuid host_id{};
  std::string host_nqn, subsystem_nqn;
};

struct ConnectFailure {
  Status status = kSuccess;
  std::uint32_t result = 0;
  std::string reason;  // For the log.

  static ConnectFailure of_field(std::size_t offset, bool is_in_data, std::string reason);
};

ConnectFailure unknown_controller();  // Or another host's: the two must look the same.

// `data` is as long as nvmf_connect_data.
std::variant<ConnectFailure, Connect> parse_connect(const Submission& entry, ConstBytes data);

}  // namespace farblk::nvme
