#include "nvme/connect.h"

#include <cstddef>

#include "core/text.h"

namespace farblk::nvme {
namespace {

// Empty unless it is a name.
std::string nqn_in(std::span<const char> field) {
  const std::string name(field.data(), strnlen(field.data(), field.size()));
  return name.size() <= NVMF_NQN_SIZE && printable(name) == name ? name : "";
}

}  // namespace

ConnectFailure ConnectFailure::of_field(std::size_t offset, bool is_in_data, std::string reason) {
  return {refusal(NVME_SC_CONNECT_INVALID_PARAM, NVME_SCT_CMD_SPECIFIC),
          static_cast<std::uint32_t>(offset) | (is_in_data ? 1U << 16 : 0), std::move(reason)};
}

ConnectFailure unknown_controller() {
  auto failure = ConnectFailure::of_field(offsetof(nvmf_connect_data, cntlid), true,
                                          "it has no such controller");
  // We may just have dropped it, and Linux would take a final refusal for the end of the disk.
  failure.status &= ~NVME_SC_DNR;
  return failure;
}

std::variant<ConnectFailure, Connect> parse_connect(const Submission& entry, ConstBytes data) {
  if ((entry.dword10 & 0xffff) != 0) {
    return ConnectFailure{refusal(NVME_SC_CONNECT_FORMAT, NVME_SCT_CMD_SPECIFIC), 0,
                          "its Connect has an unknown format"};
  }
  const auto names = from_wire<nvmf_connect_data>(data);
  const std::uint32_t size = (entry.dword11 & 0xffff) + 1;
  if (size < 2 || size > kIoQueueSize)
    return ConnectFailure::of_field(offsetof(Submission, dword11), false,
                                    "its queue is too small or too large");
  Connect connect{.command_id = entry.id,
                  .queue = static_cast<std::uint16_t>(entry.dword10 >> 16),
                  .size = static_cast<std::uint16_t>(size),
                  .controller = names.cntlid,
                  .has_flow_control = (entry.dword11 & kNoFlowControl) == 0,
                  .keep_alive = std::chrono::milliseconds(entry.dword12),
                  .host_id = from_wire<Uuid>(data),
                  .host_nqn = nqn_in(names.hostnqn),
                  .subsystem_nqn = nqn_in(names.subsysnqn)};
  if (connect.subsystem_nqn.empty())
    return ConnectFailure::of_field(offsetof(nvmf_connect_data, subsysnqn), true,
                                    "the subsystem's NQN is not a name");
  if (connect.host_nqn.empty())
    return ConnectFailure::of_field(offsetof(nvmf_connect_data, hostnqn), true,
                                    "its own NQN is not a name");
  if (connect.queue == 0 && connect.controller != kAnyController)
    return ConnectFailure::of_field(offsetof(nvmf_connect_data, cntlid), true,
                                    "it wants to choose its controller");
  return connect;
}

}  // namespace farblk::nvme
