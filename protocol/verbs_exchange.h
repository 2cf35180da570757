// What the two ends of a verbs:// path tell each other over TCP. See docs/internals/protocol.md.
#pragma once

#include <variant>

#include "protocol/handshake.h"

namespace farblk::verbs_exchange {

// Where to reach one end's two queue pairs.
struct QueueAddress {
  std::uint16_t lid = 0;
  Uuid gid{};
  std::uint8_t mtu = 0;  // As the verbs library numbers them: 1 is 256 bytes, 5 is 4096.
  std::uint32_t first_packet = 0;
  std::array<std::uint32_t, 2> queue_pairs{};
  bool needs_global_route = false;  // Its port takes only packets with a GRH.

  bool operator==(const QueueAddress&) const = default;
};

// How the client's queue pairs will send, which the server follows.
struct Traffic {
  std::uint8_t tos = 0;
  std::uint8_t service_level = 0;
  std::uint8_t ack_timeout = 17;    // 4.096 microseconds times 2 to this power.
  std::uint16_t partition_key = 0;  // 0 for the port's first.

  bool operator==(const Traffic&) const = default;
};
inline constexpr std::uint8_t kLastServiceLevel = 15, kLongestAckTimeout = 31;

struct Offer {
  QueueAddress address;
  Hello hello;
  Traffic traffic;
};

struct Answer {
  QueueAddress address;
  BufferDescriptor slots;
  Welcome welcome;
};

inline constexpr std::size_t kFrameHeaderSize = 8;

// The size of the frame that starts with these kFrameHeaderSize bytes, if it is one.
std::optional<std::size_t> frame_size(ConstBytes header);

std::vector<std::byte> frame_of(const Offer& offer);
std::vector<std::byte> frame_of(const Answer& answer);
std::vector<std::byte> frame_of(const Refusal& refusal);

std::optional<Offer> parse_offer(ConstBytes frame);
std::optional<std::variant<Answer, Refusal>> parse_reply(ConstBytes frame);

}  // namespace farblk::verbs_exchange
