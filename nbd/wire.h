// The byte layouts and numbers of the NBD protocol (doc/proto.md of the NBD project).
#pragma once

#include <boost/endian/arithmetic.hpp>
#include <cstring>

#include "block/disk.h"
#include "core/net/layout.h"

namespace farblk::nbd {

using Be16 = boost::endian::big_uint16_t;
using Be32 = boost::endian::big_uint32_t;
using Be64 = boost::endian::big_uint64_t;

// Negotiation.

inline constexpr std::uint64_t kGreetingMagic = 0x4e42444d41474943;
inline constexpr std::uint64_t kOptionMagic = 0x49484156454f5054;
inline constexpr std::uint64_t kOptionReplyMagic = 0x3e889045565a9;
inline constexpr std::uint16_t kFixedNewstyle = 1, kNoZeroes = 2;
inline constexpr std::size_t kMaxStringSize = 4096;

enum class Option : std::uint32_t {
  export_name = 1,
  abort = 2,
  list = 3,
  start_tls = 5,
  info = 6,
  go = 7,
  structured_reply = 8,
  list_meta_context = 9,
  set_meta_context = 10,
};

inline constexpr std::uint32_t kReplyIsError = 1U << 31;
enum class OptionReply : std::uint32_t {
  ack = 1,
  server = 2,
  info = 3,
  meta_context = 4,
  unsupported = kReplyIsError + 1,
  policy = kReplyIsError + 2,
  invalid = kReplyIsError + 3,
  tls_required = kReplyIsError + 5,
  unknown_export = kReplyIsError + 6,
  too_big = kReplyIsError + 9,
};

inline constexpr std::uint16_t kInfoExport = 0, kInfoName = 1, kInfoBlockSize = 3;

struct Greeting {
  Be64 magic, option_magic;
  Be16 flags;
};
struct OptionHeader {
  Be64 magic;
  Be32 option, length;
};
struct OptionReplyHeader {
  Be64 magic;
  Be32 option, type, length;
};
struct ExportInfo {
  Be64 size;
  Be16 flags;
};
struct BlockSizeInfo {
  Be32 minimum, preferred, maximum;
};

// Transmission flags.
inline constexpr std::uint16_t kHasFlags = 1 << 0, kReadOnly = 1 << 1, kSendFlush = 1 << 2,
                               kSendFua = 1 << 3, kRotational = 1 << 4, kSendTrim = 1 << 5,
                               kSendZeroes = 1 << 6, kSendDf = 1 << 7, kMultiConn = 1 << 8,
                               kSendCache = 1 << 10, kSendFastZero = 1 << 11;

// Transmission.

inline constexpr std::uint32_t kRequestMagic = 0x25609513;
inline constexpr std::uint32_t kSimpleReplyMagic = 0x67446698;
inline constexpr std::uint32_t kChunkMagic = 0x668e33ef;

enum class Command : std::uint16_t {
  read = 0,
  write = 1,
  disconnect = 2,
  flush = 3,
  trim = 4,
  cache = 5,
  write_zeroes = 6,
  block_status = 7,
};
inline constexpr std::uint16_t kFlagFua = 1, kFlagNoHole = 2, kFlagDf = 4, kFlagOneExtent = 8,
                               kFlagFastZero = 16;

inline constexpr std::uint16_t kChunkDone = 1;
inline constexpr std::uint16_t kChunkData = 1, kChunkBlockStatus = 5, kChunkError = 0x8001;
inline constexpr std::uint32_t kStateHole = 1, kStateZero = 2;
inline constexpr std::string_view kAllocationContext = "base:allocation";
inline constexpr std::uint32_t kAllocationContextId = 1;
inline constexpr std::uint32_t kStateDirty = 1;
inline constexpr std::string_view kBitmapContext = "qemu:dirty-bitmap:";  // And a snapshot's name.
inline constexpr std::uint32_t kFirstBitmapContextId = 2;

struct RequestHeader {
  Be32 magic;
  Be16 flags, command;
  Be64 cookie, offset;
  Be32 length;

  bool is(Command wanted) const { return static_cast<Command>(command.value()) == wanted; }
};
struct SimpleReply {
  Be32 magic, error;
  Be64 cookie;
};
struct ChunkHeader {
  Be32 magic;
  Be16 flags, type;
  Be64 cookie;
  Be32 length;
};
struct BlockDescriptor {
  Be32 length, state;
};
static_assert(sizeof(RequestHeader) == 28 && sizeof(SimpleReply) == 16);
static_assert(sizeof(ChunkHeader) == 20 && sizeof(OptionReplyHeader) == 20);

// What negotiation settled, beside the export.
struct Features {
  bool structured_replies = false;
  bool block_status = false;  // With the context base:allocation.
  std::uint32_t bitmaps = 0;  // How many dirty bitmaps it reports.
};

std::uint16_t transmission_flags(const Geometry& geometry, const Features& features);

// Fills in `io`, but for its buffers, and checks it. Returns 0 or the errno value to answer with.
int decode_request(const RequestHeader& header, const Geometry& geometry, const Features& features,
                   Io& io);

std::uint32_t to_wire_error(int error, const Io& io);
int from_wire_error(std::uint32_t error);

}  // namespace farblk::nbd
