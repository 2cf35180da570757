// RTRS as Linux speaks it, and farblk's additions to it. See docs/internals/protocol.md.
//
// Each parser copies what it needs before checking it, since a peer can rewrite a slot at any time.
#pragma once

#include <boost/endian/arithmetic.hpp>

#include "protocol/handshake.h"

namespace farblk::rtrs {

using U16 = boost::endian::little_uint16_t;
using U32 = boost::endian::little_uint32_t;
using U64 = boost::endian::little_uint64_t;

inline constexpr std::uint16_t kMagic = 0x1BBD;
inline constexpr std::uint16_t kVersion = 0x0200;
inline constexpr std::uint32_t kHeaderRoom = 4096;  // Less fails a kernel's scattered reads.

// In bytes that a kernel sends as zeroes and ignores.
struct Extension {
  static constexpr std::uint32_t kFarblk = 0x4B4C4246;  // "FBLK"
  U32 magic{0};
  std::uint8_t version = 0;

  static Extension of(std::uint8_t version) { return {version == 0 ? 0 : kFarblk, version}; }
  std::uint8_t agreed_version() const { return magic == kFarblk ? version : 0; }  // 0: a kernel.
};

struct ConnectRequest {
  static constexpr std::uint8_t kMayCreateSession = 0x01;
  U16 for_connection_manager{0};
  U16 magic{kMagic};
  U16 version{kVersion};
  U16 connection{0};
  U16 connections{0};
  U16 attempt{0};
  Uuid path{};
  Uuid session{};
  std::uint8_t flags = 0;
  Extension extension;
  std::array<std::byte, 6> reserved{};
};
static_assert(sizeof(ConnectRequest) == 56 && offsetof(ConnectRequest, extension) == 45);

ConnectRequest connect_request(const Hello& hello, std::uint16_t connection,
                               std::uint16_t connections);
std::optional<ConnectRequest> parse_connect_request(ConstBytes bytes);
// As much of a Hello as the request holds.
Hello hello_of(const ConnectRequest& request);

struct ConnectResponse {
  static constexpr std::uint32_t kNewKeys = 0x2;
  U16 magic{kMagic};
  U16 version{kVersion};
  boost::endian::little_int16_t error{0};  // Minus an errno value.
  U16 queue_depth{0};
  U32 max_io_size{0};
  U32 max_header_size{0};
  U32 flags{0};
  std::array<std::byte, 31> reserved{};
  Extension extension;
};
static_assert(sizeof(ConnectResponse) == 56 && offsetof(ConnectResponse, extension) == 51);

// How a server has laid out its slots.
struct Geometry {
  Limits limits;
  std::uint32_t slot_size = 0;

  static Geometry of(const Limits& limits) { return {limits, limits.max_io_size + kHeaderRoom}; }
  std::size_t total_size() const { return std::size_t{slot_size} * limits.queue_depth; }
  unsigned offset_bits() const;  // In a request's immediate value.
};

struct Acceptance {
  Geometry geometry;
  bool new_keys = false;     // Each response brings the key for its slot's next use.
  std::uint8_t version = 0;  // Of the extensions; 0 for a kernel.
};

ConnectResponse acceptance(const Limits& limits, std::uint8_t version);
std::optional<Acceptance> parse_acceptance(ConstBytes bytes);
// For a farblk client (`version` above 0), as much of the text as fits follows the errno value.
std::vector<std::byte> rejection(const Refusal& refusal, std::uint8_t version);
std::optional<Refusal> parse_rejection(ConstBytes bytes);

// The first field of every message. Those from 0x8000 up pass only between farblk ends.
enum class MessageType : std::uint16_t {
  info_request = 0,
  info_response = 1,
  write = 2,
  read = 3,
  new_key = 4,
  control = 0x8000,
  refusal = 0x8001,
  checksum = 0x8002,
};
inline constexpr std::size_t kMaxMessageBytes = kMaxControlSize + 512;

std::vector<std::byte> message(MessageType type, ConstBytes body);
// What follows the type, if it is that one.
std::optional<ConstBytes> body_of(MessageType type, ConstBytes message);

// Only a farblk server (`version` above 0) is sent more of the Hello than its session name.
std::vector<std::byte> info_request(const Hello& hello, std::uint8_t version);
// `known` is what the connect request said, and a farblk client must say the same again.
std::optional<Hello> parse_info_request(ConstBytes bytes, const Hello& known);

struct SlotAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
};

struct InfoResponse {
  std::vector<SlotAddress> slots;
  Welcome welcome;
};

std::size_t max_info_response_size(const Geometry& geometry);
std::vector<std::byte> info_response(const BufferDescriptor& slots, const Welcome* welcome);
std::optional<InfoResponse> parse_info_response(ConstBytes bytes, const Acceptance& accepted);
// Fails unless the regions hold exactly the queue's slots.
std::optional<std::vector<SlotAddress>> cut_into_slots(std::span<const BufferDescriptor> regions,
                                                       const Geometry& geometry);

// Immediate values, in host byte order.
enum class ImmediateType : std::uint8_t {
  request = 0,
  response = 1,
  response_invalidated = 2,
  heartbeat = 8,
  heartbeat_answer = 9,
};
inline constexpr unsigned kPayloadBits = 28;
inline constexpr unsigned kResponseSlotBits = 19;
// A heartbeat with this payload asks for an answer of kLargestPacket bytes. A kernel gives the
// usual empty one.
inline constexpr std::uint32_t kAnswerAtFullSize = 1;
inline constexpr std::uint32_t kLargestPacket = 4096;

constexpr std::uint32_t immediate(ImmediateType type, std::uint32_t payload = 0) {
  return static_cast<std::uint32_t>(type) << kPayloadBits | payload;
}
constexpr ImmediateType type_of(std::uint32_t value) {
  return static_cast<ImmediateType>(value >> kPayloadBits);
}
constexpr std::uint32_t payload_of(std::uint32_t value) {
  return value & ((1U << kPayloadBits) - 1);
}
constexpr std::uint32_t response_immediate(std::uint32_t slot, int status, bool invalidated) {
  return immediate(invalidated ? ImmediateType::response_invalidated : ImmediateType::response,
                   static_cast<std::uint32_t>(status) << kResponseSlotBits | slot);
}
constexpr std::uint32_t response_slot(std::uint32_t value) {
  return value & ((1U << kResponseSlotBits) - 1);
}
constexpr int response_status(std::uint32_t value) {
  return static_cast<int>(payload_of(value) >> kResponseSlotBits);
}
// `offset` is where, in the slot, the header ends and the transport's own message begins.
std::uint32_t request_immediate(const Geometry& geometry, std::uint32_t slot, std::size_t offset);

// All of a request but its data. In the slot it follows the data, or the room for it.
struct Request {
  std::uint32_t slot = 0;
  bool is_read = false;
  std::uint32_t data_size = 0;
  ConstBytes header;
  BufferDescriptor target;  // Of a read.
  bool invalidate_target = false;
  std::uint32_t checksum = 0;
};
inline constexpr std::size_t kMaxTrailerSize = kMaxHeaderSize + 28;
using HeaderCopy = std::array<std::byte, kMaxHeaderSize>;

// Returns the size written. `trailer` has room for kMaxTrailerSize bytes.
std::size_t write_trailer(Bytes trailer, const Request& request, bool with_checksum);
// The result's header lies in `copy`.
std::optional<Request> parse_request(std::uint32_t value, ConstBytes slots,
                                     const Geometry& geometry, bool with_checksum,
                                     HeaderCopy& copy);

// What a response carries beside its immediate value: a kernel's new key, or farblk's checksum.
struct ResponseNote {
  U16 type;
  U16 slot;
  U32 value;
};
std::optional<std::uint32_t> parse_note(ConstBytes bytes, MessageType type, std::uint32_t slot);

}  // namespace farblk::rtrs
