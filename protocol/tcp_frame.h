// The framing of tcp:// and tls:// paths. See docs/internals/protocol.md.
#pragma once

#include <boost/endian/arithmetic.hpp>

#include "protocol/codec.h"

namespace farblk {

// Each end starts with this.
inline constexpr std::string_view kStreamMagic = "FARBLK\r\n";

enum class FrameType : std::uint8_t {
  hello = 1,
  welcome = 2,
  refusal = 3,
  read = 4,
  write = 5,
  response = 6,
  heartbeat = 7,
  heartbeat_answer = 8,
  control = 9,
  receiving = 10,  // "Your data is arriving": a sign of life while a heartbeat queues behind it.
};

// Followed by the body, and then, for a write or a response, by `length` bytes of data.
struct FrameHeader {
  FrameType type{};
  std::uint8_t reserved = 0;
  boost::endian::little_uint16_t body_size = 0;
  boost::endian::little_uint16_t slot = 0;
  boost::endian::little_uint16_t status = 0;
  boost::endian::little_uint32_t length = 0;
  boost::endian::little_uint32_t checksum = 0;
  boost::endian::little_uint64_t address = 0;  // Of the client's buffer, for a read.
};
static_assert(sizeof(FrameHeader) == 24);

struct Frame {
  FrameHeader header;
  ConstBytes body;  // Within the input.
  std::size_t size() const { return sizeof header + body.size(); }
};

enum class ParseResult : std::uint8_t { complete, incomplete, malformed };

ParseResult parse_stream_magic(ConstBytes input);
// Checks all that does not depend on the session's limits.
ParseResult parse_frame(ConstBytes input, Frame& frame);

}  // namespace farblk
