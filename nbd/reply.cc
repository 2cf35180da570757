#include "nbd/reply.h"

namespace farblk::nbd {
namespace {

struct DataChunk {
  ChunkHeader header;
  Be64 offset;
};

struct ErrorChunk {
  ChunkHeader header;
  Be32 error;
  Be16 message_length;
};

ChunkHeader only_chunk(std::uint16_t type, Be64 cookie, std::size_t length) {
  return {kChunkMagic, kChunkDone, type, cookie, static_cast<std::uint32_t>(length)};
}

std::uint32_t state_in(std::uint32_t context, const Extent& extent) {
  if (context == kAllocationContextId)
    return (extent.hole ? kStateHole : 0) | (extent.zero ? kStateZero : 0);
  return (extent.unchanged >> (context - kFirstBitmapContextId) & 1) != 0 ? 0 : kStateDirty;
}

// One chunk for each context. Their ids follow each other.
void write_extents(Stream& stream, const Features& features, Be64 cookie,
                   std::span<const Extent> extents) {
  const std::uint32_t end = kFirstBitmapContextId + features.bitmaps;
  for (std::uint32_t context = features.block_status ? kAllocationContextId : kFirstBitmapContextId;
       context < end; ++context) {
    const std::size_t length = sizeof(Be32) + extents.size() * sizeof(BlockDescriptor);
    ChunkHeader header = only_chunk(kChunkBlockStatus, cookie, length);
    if (context + 1 < end) header.flags = 0;
    stream.write(as_wire(header));
    stream.write(as_wire(Be32(context)));
    for (const Extent& extent : extents) {
      // The length fits, since it lies within the request.
      stream.write(as_wire(
          BlockDescriptor{static_cast<std::uint32_t>(extent.length), state_in(context, extent)}));
    }
  }
}

}  // namespace

// A read is never split into chunks, so DF needs no handling.
bool write_reply(Stream& stream, const Features& features, Be64 cookie, const Io& io) {
  const std::uint32_t error = to_wire_error(io.error, io);
  const bool has_payload = io.kind == IoKind::read || io.kind == IoKind::extents;
  if (!has_payload || !features.structured_replies) {
    stream.write(as_wire(SimpleReply{kSimpleReplyMagic, error, cookie}));
  } else if (error != 0) {
    constexpr std::size_t kLength = sizeof(ErrorChunk) - sizeof(ChunkHeader);
    stream.write(as_wire(ErrorChunk{only_chunk(kChunkError, cookie, kLength), error, 0}));
  } else if (io.kind == IoKind::read) {
    const ChunkHeader header = only_chunk(kChunkData, cookie, sizeof(Be64) + io.length);
    stream.write(as_wire(DataChunk{header, io.offset}));
  } else {
    write_extents(stream, features, cookie, io.extents);
  }
  return io.kind == IoKind::read && error == 0;
}

}  // namespace farblk::nbd
