#include "protocol/control.h"

#include "core/system.h"

namespace farblk {
namespace {

std::vector<std::byte> sealed(Encoder& body) {
  const std::vector<std::byte> bytes = body.take();
  return Encoder()(crc32c(bytes)).raw(bytes).take();
}

}  // namespace

std::vector<std::byte> encode_fence(ControlType type, const Incarnation& incarnation) {
  return sealed(Encoder()(type)(incarnation.path)(incarnation.count));
}

std::optional<std::vector<std::byte>> encode_message(std::span<const ConstBytes> parts) {
  Encoder encoder;
  encoder(ControlType::message);
  std::size_t room = kMaxMessageSize;
  for (const ConstBytes part : parts) {
    if (part.size() > room) return std::nullopt;
    room -= part.size();
    encoder.raw(part);
  }
  return sealed(encoder);
}

std::optional<Control> decode_control(ConstBytes bytes) {
  Decoder decoder(bytes);
  std::uint32_t checksum = 0;
  if (!decoder(checksum).ok() || checksum != crc32c(decoder.rest())) return std::nullopt;
  Control control;
  decoder(control.type);
  if (control.type == ControlType::fence || control.type == ControlType::fenced) {
    decoder(control.incarnation.path)(control.incarnation.count);
  }
  control.message = decoder.rest();
  if (!decoder.ok() || control.message.size() > kMaxMessageSize) return std::nullopt;
  return control;
}

}  // namespace farblk
