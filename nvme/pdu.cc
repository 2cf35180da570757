#include "nvme/pdu.h"

#include <cstddef>

#include "core/system.h"

namespace farblk::nvme {
namespace {

// 0 for a type that there is not.
std::size_t header_length_of(PduType type) {
  switch (type) {
    case PduType::greeting:
    case PduType::welcome:
      return sizeof(GreetingPdu);
    case PduType::host_termination:
    case PduType::target_termination:
      return sizeof(TerminationPdu);
    case PduType::command:
      return sizeof(CommandPdu);
    case PduType::response:
      return sizeof(ResponsePdu);
    case PduType::data_to_target:
    case PduType::data_to_host:
    case PduType::ready_for_data:
      return sizeof(DataPdu);
  }
  return 0;
}

bool may_have_data(PduType type) {
  return type == PduType::command || type == PduType::data_to_target ||
         type == PduType::data_to_host;
}

constexpr Violation bad_field(std::size_t offset, std::string_view what) {
  return {Offence::bad_field, static_cast<std::uint16_t>(offset), what};
}

}  // namespace

std::variant<Incomplete, Violation, Pdu> parse_pdu(ConstBytes input, const Framing& framing) {
  if (input.size() < sizeof(PduHeader)) return Incomplete();
  const auto header = from_wire<PduHeader>(input);
  const std::size_t header_length = header_length_of(header.type);
  if (header_length == 0)
    return bad_field(offsetof(PduHeader, type), "something that is not NVMe/TCP");
  if (header.header_length != header_length)
    return bad_field(offsetof(PduHeader, header_length), "a header of the wrong length");

  const bool has_digests = header.type >= PduType::command;
  const bool has_header_digest = has_digests && framing.has_header_digests;
  if (has_digests && has_header_digest != ((header.flags & kHasHeaderDigest) != 0))
    return bad_field(offsetof(PduHeader, flags),
                     "a header digest that was not agreed, or lacks one that was");
  const std::uint32_t header_end = header_length + (has_header_digest ? kDigestSize : 0);
  if (input.size() < header_end) return Incomplete();
  Pdu pdu{header.type, header.flags, input.first(header_length), header_end};
  if (has_header_digest &&
      crc32c(pdu.header) != from_wire<std::uint32_t>(input.subspan(header_length)))
    return Violation{Offence::bad_header_digest, 0, "a header whose digest is wrong"};

  // Nothing counts after a termination.
  const bool is_last_word =
      header.type == PduType::host_termination || header.type == PduType::target_termination;
  if (header.length == header_end || is_last_word) return pdu;
  const std::uint32_t trailer = framing.has_data_digests ? kDigestSize : 0;
  if (!may_have_data(header.type) || header.length <= header_end + trailer)
    return bad_field(offsetof(PduHeader, length), "a PDU of the wrong length");
  if (framing.has_data_digests != ((header.flags & kHasDataDigest) != 0))
    return bad_field(offsetof(PduHeader, flags),
                     "a data digest that was not agreed, or lacks one that was");
  if (header.data_offset < header_end || header.data_offset >= header.length - trailer)
    return bad_field(offsetof(PduHeader, data_offset), "data at an offset outside its PDU");
  if (input.size() < header.data_offset) return Incomplete();
  pdu.before_data = header.data_offset;
  pdu.data_length = header.length - trailer - header.data_offset;
  return pdu;
}

std::optional<Violation> check_data_pdu(const Pdu& pdu, std::uint16_t command_id, ByteRange lacks) {
  const auto piece = from_wire<DataPdu>(pdu.header);
  if (piece.id != command_id)
    return bad_field(offsetof(DataPdu, id), "data with the id of another command");
  if (piece.length != pdu.data_length || piece.length == 0)
    return bad_field(offsetof(DataPdu, length), "data of another length than it says");
  if (piece.offset != lacks.offset || piece.length > lacks.length)
    return Violation{Offence::out_of_range, 0, "data out of order, or past the end of its command"};
  if (((pdu.flags & kIsLast) != 0) != (piece.length == lacks.length))
    return bad_field(offsetof(PduHeader, flags), "data with a wrong mark of its end");
  return std::nullopt;
}

std::variant<Violation, Framing> parse_greeting(const Pdu& pdu) {
  constexpr std::uint8_t kWidestAlignment = 31;
  if (pdu.type != PduType::greeting)
    return Violation{Offence::out_of_sequence, 0, "something else before its greeting"};
  const auto greeting = from_wire<GreetingPdu>(pdu.header);
  if (greeting.version != 0)
    return Violation{Offence::unsupported, offsetof(GreetingPdu, version),
                     "an unknown version of the protocol"};
  if (greeting.alignment > kWidestAlignment)
    return bad_field(offsetof(GreetingPdu, alignment), "an alignment that is too wide");
  return Framing{(greeting.digests & kHasHeaderDigest) != 0,
                 (greeting.digests & kHasDataDigest) != 0, 4 * (greeting.alignment + 1U)};
}

}  // namespace farblk::nvme
