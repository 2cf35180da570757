// Finds the parts of a PDU, and checks all that can be checked without knowing what came before.
#pragma once

#include <optional>
#include <variant>

#include "core/geometry.h"
#include "nvme/wire.h"

namespace farblk::nvme {

inline constexpr std::uint32_t kDigestSize = 4;

// What the two ends of a connection have agreed on.
struct Framing {
  bool has_header_digests = false, has_data_digests = false;
  std::uint32_t alignment = 4;  // Of the data in what we send.
};

struct Pdu {
  PduType type{};
  std::uint8_t flags = 0;
  ConstBytes header;              // As long as its type's layout.
  std::uint32_t before_data = 0;  // All of it is in the input.
  std::uint32_t data_length = 0;
};

struct Violation {
  Offence offence{};
  std::uint16_t field = 0;  // Its offset in the header.
  std::string_view what;    // For the log, after "it has sent".
};

struct Incomplete {};

std::variant<Incomplete, Violation, Pdu> parse_pdu(ConstBytes input, const Framing& framing);

// For a host's data, which must be the next part of what its command still `lacks`.
std::optional<Violation> check_data_pdu(const Pdu& pdu, std::uint16_t command_id, ByteRange lacks);

// What a host's greeting asks for.
std::variant<Violation, Framing> parse_greeting(const Pdu& pdu);

}  // namespace farblk::nvme
