// What two farblk ends say outside any request. See docs/internals/protocol.md.
#pragma once

#include "protocol/handshake.h"

namespace farblk {

enum class ControlType : std::uint8_t {
  message = 1,  // The application's.
  fence = 2,    // Client: close this incarnation, and tell me when its requests have all ended.
  fenced = 3,   // Server: they have.
};

struct Control {
  ControlType type{};  // Unknown types are to be ignored.
  Incarnation incarnation;
  ConstBytes message;  // Within the input.
};

std::vector<std::byte> encode_fence(ControlType type, const Incarnation& incarnation);
// Nothing if the parts exceed kMaxMessageSize.
std::optional<std::vector<std::byte>> encode_message(std::span<const ConstBytes> parts);
// Nothing if it is malformed or its checksum is wrong.
std::optional<Control> decode_control(ConstBytes bytes);

}  // namespace farblk
