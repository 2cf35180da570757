// The layouts of NVMe/TCP that libnvme's header lacks.
#pragma once

#include <nvme/types.h>

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

#include "core/net/layout.h"

namespace farblk::nvme {

static_assert(std::endian::native == std::endian::little,
              "libnvme's structures are used as they are");

inline constexpr std::uint32_t kNamespaceId = 1;  // A subsystem has just this one.
inline constexpr std::uint16_t kAnyController = 0xffff, kLastControllerId = 0xffef;
inline constexpr std::string_view kDiscoveryNqn = NVME_DISC_SUBSYS_NAME;

// What we offer.
inline constexpr std::uint32_t kLongestTransfer = 1 << 20;
inline constexpr std::uint32_t kIoCapsuleData = 64 << 10, kAdminCapsuleData = 8 << 10;
inline constexpr std::uint16_t kIoQueueSize = 128, kAdminQueueSize = 32, kMostIoQueues = 64;

// A PDU (protocol data unit) is one message on a connection.

enum class PduType : std::uint8_t {
  greeting = 0,  // ICReq.
  welcome = 1,   // ICResp.
  host_termination = 2,
  target_termination = 3,
  command = 4,
  response = 5,
  data_to_target = 6,  // H2CData.
  data_to_host = 7,    // C2HData.
  ready_for_data = 9,  // R2T.
};

inline constexpr std::uint8_t kHasHeaderDigest = 1, kHasDataDigest = 2, kIsLast = 4, kIsSuccess = 8;

struct PduHeader {
  PduType type{};
  std::uint8_t flags = 0, header_length = 0, data_offset = 0;
  std::uint32_t length = 0;
};

struct GreetingPdu {  // And the welcome.
  PduHeader header;
  std::uint16_t version = 0;
  std::uint8_t alignment = 0, digests = 0;
  std::uint32_t limit = 0;  // In the welcome, the longest data of one PDU.
  std::array<std::byte, 112> reserved{};
};

enum class Offence : std::uint16_t {
  bad_field = 1,
  out_of_sequence = 2,
  bad_header_digest = 3,
  out_of_range = 4,
  over_limit = 5,
  unsupported = 6,
};

struct TerminationPdu {
  PduHeader header;
  Offence offence{};
  std::array<std::uint16_t, 2> field{};  // Its offset, in the first.
  std::array<std::byte, 10> reserved{};
};

inline constexpr std::uint8_t kFabricsOpcode = nvme_admin_fabrics;
inline constexpr std::uint8_t kUsesDescriptors = 0x40, kFusedBits = 3;
inline constexpr std::uint8_t kDataInCapsule = 0x01, kDataInOwnPdus = 0x5a;
inline constexpr std::uint32_t kForceUnitAccess = 1U << 30;
inline constexpr std::uint32_t kNoFlowControl = 4 << 16;  // In dword 11 of a Connect.

struct Submission {
  std::uint8_t opcode = 0, flags = kUsesDescriptors;
  std::uint16_t id = 0;
  std::uint32_t namespace_id = 0;  // A fabrics command has its kind here.
  std::array<std::uint64_t, 2> reserved{};
  std::uint64_t data_offset = 0;
  std::uint32_t data_length = 0;
  std::array<std::uint8_t, 3> reserved_too{};
  std::uint8_t data_place = kDataInOwnPdus;
  std::uint32_t dword10 = 0, dword11 = 0, dword12 = 0, dword13 = 0, dword14 = 0, dword15 = 0;

  bool is_fabrics() const { return opcode == kFabricsOpcode; }
  std::uint8_t kind() const { return is_fabrics() ? namespace_id & 0xff : opcode; }
  bool sends_data() const { return (kind() & 1) != 0; }
  std::uint64_t first_block() const { return std::uint64_t{dword11} << 32 | dword10; }
};

struct CommandPdu {
  PduHeader header{PduType::command};
  Submission entry;
};

struct ResponsePdu {
  PduHeader header{PduType::response};
  std::uint64_t result = 0;
  std::uint16_t head = 0, queue = 0, id = 0, shifted_status = 0;
};

struct DataPdu {  // In both directions, and the request for it.
  PduHeader header;
  std::uint16_t id = 0, tag = 0;
  std::uint32_t offset = 0, length = 0, reserved = 0;
};

static_assert(sizeof(GreetingPdu) == 128 && sizeof(TerminationPdu) == 24 &&
              sizeof(CommandPdu) == 72 && sizeof(ResponsePdu) == 24 && sizeof(DataPdu) == 24);

using Status = std::uint16_t;
inline constexpr Status kSuccess = NVME_SC_SUCCESS;

// The host is not to try again.
constexpr Status refusal(unsigned code, unsigned type = NVME_SCT_GENERIC) {
  return static_cast<Status>(NVME_SC_DNR | type << 8 | code);
}
constexpr Status retry_after(unsigned code, unsigned type) {
  return static_cast<Status>(type << 8 | code);
}

inline constexpr Status kInvalidField = refusal(NVME_SC_INVALID_FIELD);
inline constexpr Status kInvalidOpcode = refusal(NVME_SC_INVALID_OPCODE);
inline constexpr Status kOutOfSequence = refusal(NVME_SC_CMD_SEQ_ERROR);
// Linux sends such a command again at once, as often as it takes, with a new time limit.
inline constexpr Status kSendAgain = retry_after(NVME_SC_ANA_INTERNAL_PATH_ERROR, NVME_SCT_PATH);

}  // namespace farblk::nvme
