#include "protocol/rtrs.h"

#include <algorithm>
#include <bit>

#include "core/memory.h"

namespace farblk::rtrs {
namespace {

struct InfoRequestLayout {
  U16 type{0};
  std::array<char, 255> name{};
  std::array<std::byte, 15> reserved{};
};
static_assert(sizeof(InfoRequestLayout) == 272);

struct InfoResponseLayout {
  U16 type;
  U16 regions;
  U32 reserved;
};

struct DescriptorLayout {
  U64 address;
  U32 key;
  U32 length;
};

struct TransferLayout {
  U16 type;
  U16 header_size;
};

struct ReadLayout {
  static constexpr std::uint16_t kInvalidate = 0x1;
  U16 flags;
  U16 descriptors;
};

constexpr std::uint16_t number_of(MessageType type) { return static_cast<std::uint16_t>(type); }

bool speaks_rtrs(const auto& layout) {
  return layout && layout->magic == kMagic && layout->version >> 8 == kVersion >> 8;
}

// Loads a value and moves past it.
template <WireLayout T>
std::optional<T> take_layout(ConstBytes& bytes) {
  const auto value = wire_load<T>(bytes);
  if (value) bytes = bytes.subspan(sizeof(T));
  return value;
}

bool parse_read_fields(ConstBytes& rest, Request& request) {
  const auto read = take_layout<ReadLayout>(rest);
  if (!read || read->descriptors > 1) return false;
  if (read->descriptors == 0) return request.data_size == 0;
  const auto target = take_layout<DescriptorLayout>(rest);
  if (!target || target->length == 0 || target->length != request.data_size) return false;
  request.target = {.address = target->address, .length = target->length, .key = target->key};
  request.invalidate_target = (read->flags & ReadLayout::kInvalidate) != 0;
  return true;
}

}  // namespace

ConnectRequest connect_request(const Hello& hello, std::uint16_t connection,
                               std::uint16_t connections) {
  return {.connection = connection,
          .connections = connections,
          .attempt = hello.incarnation.count,
          .path = hello.incarnation.path,
          .session = hello.session,
          .flags = hello.may_create_session ? ConnectRequest::kMayCreateSession : std::uint8_t{0},
          .extension = Extension::of(hello.version)};
}

std::optional<ConnectRequest> parse_connect_request(ConstBytes bytes) {
  const auto request = wire_load<ConnectRequest>(bytes);
  if (!speaks_rtrs(request) || request->connection >= request->connections) return std::nullopt;
  return request;
}

Hello hello_of(const ConnectRequest& request) {
  return {.version = request.extension.agreed_version(),
          .session = request.session,
          .incarnation = {.path = request.path, .count = request.attempt},
          .may_create_session = (request.flags & ConnectRequest::kMayCreateSession) != 0};
}

unsigned Geometry::offset_bits() const {
  return kPayloadBits - std::bit_width(limits.queue_depth - 1);
}

ConnectResponse acceptance(const Limits& limits, std::uint8_t version) {
  return {.queue_depth = static_cast<std::uint16_t>(limits.queue_depth),
          .max_io_size = limits.max_io_size,
          .max_header_size = kHeaderRoom,
          .extension = Extension::of(std::min(version, kProtocolVersion))};
}

std::optional<Acceptance> parse_acceptance(ConstBytes bytes) {
  const auto response = wire_load<ConnectResponse>(bytes);
  if (!speaks_rtrs(response) || response->error != 0) return std::nullopt;
  const std::uint32_t whole_pages = response->max_io_size / kPageSize * kPageSize;
  const std::uint64_t slot_size = std::uint64_t{response->max_io_size} + response->max_header_size;
  const Geometry geometry{{response->queue_depth, whole_pages},
                          static_cast<std::uint32_t>(slot_size)};
  if (!is_valid(geometry.limits) || response->max_header_size < kMaxTrailerSize ||
      slot_size > std::uint64_t{1} << geometry.offset_bits()) {
    return std::nullopt;
  }
  return Acceptance{.geometry = geometry,
                    .new_keys = (response->flags & ConnectResponse::kNewKeys) != 0,
                    .version = response->extension.agreed_version()};
}

std::vector<std::byte> rejection(const Refusal& refusal, std::uint8_t version) {
  const ConnectResponse response{.error = static_cast<std::int16_t>(-errno_of(refusal.code)),
                                 .extension = Extension::of(std::min(version, kProtocolVersion))};
  Encoder encoder;
  encoder.raw(wire_bytes(response));
  if (version > 0) {
    constexpr std::size_t kTextRoom = 87;  // A reject carries 148 bytes in all.
    const std::string text = refusal.message.substr(0, kTextRoom);
    const bool details_fit = text.size() + refusal.details.size() <= kTextRoom;
    encoder.raw(encode_refusal({refusal.code, text, details_fit ? refusal.details : ""}));
  }
  return encoder.take();
}

std::optional<Refusal> parse_rejection(ConstBytes bytes) {
  const auto response = take_layout<ConnectResponse>(bytes);
  if (!speaks_rtrs(response) || response->error >= 0) return std::nullopt;
  if (response->extension.agreed_version() > 0) return decode_refusal(bytes);
  return refusal_from_errno(-response->error);
}

std::vector<std::byte> message(MessageType type, ConstBytes body) {
  return Encoder()(type).raw(body).take();
}

std::optional<ConstBytes> body_of(MessageType type, ConstBytes message) {
  const auto found = take_layout<U16>(message);
  return found && *found == number_of(type) ? std::optional(message) : std::nullopt;
}

std::vector<std::byte> info_request(const Hello& hello, std::uint8_t version) {
  InfoRequestLayout layout;
  hello.session_name.copy(layout.name.data(), layout.name.size() - 1);
  Encoder encoder;
  encoder.raw(wire_bytes(layout));
  if (version > 0) encoder.raw(encode(hello));
  return encoder.take();
}

std::optional<Hello> parse_info_request(ConstBytes bytes, const Hello& known) {
  const auto layout = take_layout<InfoRequestLayout>(bytes);
  if (!layout || layout->type != number_of(MessageType::info_request)) return std::nullopt;
  if (known.version == 0) {
    const auto* end = std::ranges::find(layout->name, '\0');
    if (end == layout->name.end()) return std::nullopt;
    Hello hello = known;
    hello.session_name.assign(layout->name.begin(), end);
    hello.service = kBlockService;
    return hello;
  }
  auto hello = decode<Hello>(bytes);
  const bool agrees = hello && hello->version == known.version && hello->session == known.session &&
                      hello->incarnation == known.incarnation;
  return agrees ? hello : std::nullopt;
}

std::size_t max_info_response_size(const Geometry& geometry) {
  return sizeof(InfoResponseLayout) + sizeof(DescriptorLayout) * geometry.limits.queue_depth;
}

std::vector<std::byte> info_response(const BufferDescriptor& slots, const Welcome* welcome) {
  Encoder encoder;
  encoder.raw(wire_bytes(InfoResponseLayout{number_of(MessageType::info_response), 1, 0}));
  encoder.raw(wire_bytes(DescriptorLayout{slots.address, slots.key, slots.length}));
  if (welcome != nullptr) encoder.raw(encode(*welcome));
  return encoder.take();
}

std::optional<std::vector<SlotAddress>> cut_into_slots(std::span<const BufferDescriptor> regions,
                                                       const Geometry& geometry) {
  std::vector<SlotAddress> slots;
  for (const BufferDescriptor& region : regions) {
    const std::uint32_t count = region.length / geometry.slot_size;
    if (count == 0 || region.length % geometry.slot_size != 0 ||
        !fits(slots.size(), count, geometry.limits.queue_depth)) {
      return std::nullopt;
    }
    for (std::uint64_t i = 0; i < count; ++i) {
      slots.push_back({region.address + i * geometry.slot_size, region.key});
    }
  }
  if (slots.size() != geometry.limits.queue_depth) return std::nullopt;
  return slots;
}

std::optional<InfoResponse> parse_info_response(ConstBytes bytes, const Acceptance& accepted) {
  const auto layout = take_layout<InfoResponseLayout>(bytes);
  if (!layout || layout->type != number_of(MessageType::info_response)) return std::nullopt;
  std::vector<BufferDescriptor> regions;
  while (regions.size() < layout->regions) {
    const auto region = take_layout<DescriptorLayout>(bytes);
    if (!region) return std::nullopt;
    regions.push_back({.address = region->address, .length = region->length, .key = region->key});
  }
  auto slots = cut_into_slots(regions, accepted.geometry);
  auto welcome = accepted.version > 0 ? decode<Welcome>(bytes)
                                      : Welcome{.version = 0, .limits = accepted.geometry.limits};
  if (!slots || !welcome || welcome->limits != accepted.geometry.limits ||
      (welcome->version == 0) != (accepted.version == 0)) {
    return std::nullopt;
  }
  return InfoResponse{std::move(*slots), std::move(*welcome)};
}

std::uint32_t request_immediate(const Geometry& geometry, std::uint32_t slot, std::size_t offset) {
  return immediate(ImmediateType::request,
                   slot << geometry.offset_bits() | static_cast<std::uint32_t>(offset));
}

std::size_t write_trailer(Bytes trailer, const Request& request, bool with_checksum) {
  std::size_t size = 0;
  const auto append = [&](ConstBytes bytes) {
    std::ranges::copy(bytes, trailer.subspan(size).begin());
    size += bytes.size();
  };
  append(request.header);
  const MessageType type = request.is_read ? MessageType::read : MessageType::write;
  append(wire_bytes(
      TransferLayout{number_of(type), static_cast<std::uint16_t>(request.header.size())}));
  if (request.is_read) {
    const BufferDescriptor& target = request.target;
    append(wire_bytes(ReadLayout{request.invalidate_target ? ReadLayout::kInvalidate : 0,
                                 request.data_size > 0 ? 1 : 0}));
    if (request.data_size > 0) {
      append(wire_bytes(DescriptorLayout{target.address, target.key, target.length}));
    }
  }
  if (with_checksum) append(wire_bytes(U32(request.checksum)));
  return size;
}

std::optional<Request> parse_request(std::uint32_t value, ConstBytes slots,
                                     const Geometry& geometry, bool with_checksum,
                                     HeaderCopy& copy) {
  Request request{.slot = payload_of(value) >> geometry.offset_bits()};
  const std::uint32_t offset = value & ((1U << geometry.offset_bits()) - 1);
  if (request.slot >= geometry.limits.queue_depth || offset >= geometry.slot_size) {
    return std::nullopt;
  }
  const ConstBytes slot =
      slots.subspan(std::size_t{request.slot} * geometry.slot_size, geometry.slot_size);
  ConstBytes rest = slot.subspan(offset);
  const auto transfer = take_layout<TransferLayout>(rest);
  if (!transfer || transfer->header_size > std::min<std::size_t>(offset, copy.size())) {
    return std::nullopt;
  }
  request.data_size = offset - transfer->header_size;
  request.is_read = transfer->type == number_of(MessageType::read);
  const bool is_sound = request.is_read ? parse_read_fields(rest, request)
                                        : transfer->type == number_of(MessageType::write);
  if (!is_sound || request.data_size > geometry.limits.max_io_size) return std::nullopt;
  if (with_checksum) {
    const auto checksum = take_layout<U32>(rest);
    if (!checksum) return std::nullopt;
    request.checksum = *checksum;
  }
  std::memcpy(copy.data(), slot.data() + request.data_size, transfer->header_size);
  request.header = ConstBytes(copy).first(transfer->header_size);
  return request;
}

std::optional<std::uint32_t> parse_note(ConstBytes bytes, MessageType type, std::uint32_t slot) {
  const auto note = wire_load<ResponseNote>(bytes);
  if (!note || note->type != number_of(type) || note->slot != slot) return std::nullopt;
  return note->value;
}

}  // namespace farblk::rtrs
