#include "protocol/block_extensions.h"

#include <bit>

namespace farblk {

std::vector<std::byte> encode_listing_page(std::span<const ExportListing> exports) {
  Encoder entries;
  std::uint16_t count = 0;
  std::size_t size = sizeof count;
  for (const ExportListing& listing : exports) {
    const auto entry = encode(listing);
    size += entry.size();
    if (size > kExtensionReplySize) break;
    entries.raw(entry);
    ++count;
  }
  return Encoder()(count).raw(entries.take()).take();
}

std::optional<std::vector<ExportListing>> decode_listing_page(ConstBytes bytes) {
  Decoder decoder(bytes);
  std::uint16_t count = 0;
  decoder(count);
  std::vector<ExportListing> exports;
  while (decoder.ok() && exports.size() < count) {
    ExportListing::fields(exports.emplace_back(), decoder);
  }
  return decoder.ok() ? std::optional(std::move(exports)) : std::nullopt;
}

std::vector<std::byte> encode_extents(std::span<const Extent> extents) {
  Encoder encoder;
  encoder(static_cast<std::uint16_t>(extents.size()));
  for (const Extent& extent : extents) {
    encoder(static_cast<std::uint32_t>(extent.length))(extent.hole)(extent.zero);
  }
  // Apart from the rest, where an earlier release has only the padding, which means "changed".
  for (const Extent& extent : extents) encoder(extent.unchanged != 0);
  return encoder.take();
}

std::span<Extent> decode_extents(ConstBytes bytes, std::uint64_t length, std::span<Extent> room) {
  Decoder decoder(bytes);
  std::uint16_t count = 0;
  decoder(count);
  if (count > kMaxExtentsPerReply) return {};
  room = room.first(std::min<std::size_t>(count, room.size()));
  for (std::size_t i = 0; i < count; ++i) {
    std::uint32_t size = 0;
    Extent extent;
    decoder(size)(extent.hole)(extent.zero);
    if (!decoder.ok() || size == 0 || size > length) return {};
    extent.length = size;
    length -= size;
    if (i < room.size()) room[i] = extent;
  }
  for (Extent& extent : room) {
    bool is_unchanged = false;
    decoder(is_unchanged);
    extent.unchanged = is_unchanged ? 1 : 0;
  }
  return room;
}

bool is_plausible(const Geometry& geometry) {
  constexpr std::uint32_t kLargestBlock = 64 << 10;  // NBD's limit.
  return geometry.size <= INT64_MAX && std::has_single_bit(geometry.block_size) &&
         geometry.block_size <= kLargestBlock &&
         std::has_single_bit(geometry.preferred_block_size) &&
         geometry.preferred_block_size <= kUsualMaxTransfer;
}

}  // namespace farblk
