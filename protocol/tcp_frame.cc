#include "protocol/tcp_frame.h"

#include "protocol/handshake.h"

namespace farblk {
namespace {

// Unused fields must be zero, so that a damaged request cannot pass for a harmless frame.
bool is_well_formed(const FrameHeader& header) {
  if (header.reserved != 0) return false;
  const bool names_no_request = header.slot == 0 && header.status == 0 && header.length == 0 &&
                                header.checksum == 0 && header.address == 0;
  switch (header.type) {
    case FrameType::read:
    case FrameType::write:
      return header.body_size <= kMaxHeaderSize && header.status == 0;
    case FrameType::response:
      return header.body_size == 0 && header.status <= kMaxStatus;
    case FrameType::hello:
    case FrameType::welcome:
    case FrameType::refusal:
    case FrameType::control:
      return header.body_size <= kMaxControlSize && names_no_request;
    case FrameType::heartbeat:
    case FrameType::heartbeat_answer:
    case FrameType::receiving:
      return header.body_size == 0 && names_no_request;
  }
  return false;
}

}  // namespace

ParseResult parse_stream_magic(ConstBytes input) {
  const std::string_view start = text_of(input).substr(0, kStreamMagic.size());
  if (!kStreamMagic.starts_with(start)) return ParseResult::malformed;
  return start == kStreamMagic ? ParseResult::complete : ParseResult::incomplete;
}

ParseResult parse_frame(ConstBytes input, Frame& frame) {
  const auto header = wire_load<FrameHeader>(input);
  if (!header) return ParseResult::incomplete;
  if (!is_well_formed(*header)) return ParseResult::malformed;
  if (input.size() < sizeof *header + header->body_size) return ParseResult::incomplete;
  frame = {.header = *header, .body = input.subspan(sizeof *header, header->body_size)};
  return ParseResult::complete;
}

}  // namespace farblk
