// RNBD's messages, which travel as the headers of transport requests.
#pragma once

#include <boost/endian/arithmetic.hpp>

#include "protocol/block_access.h"
#include "protocol/codec.h"

namespace farblk::rnbd {

using boost::endian::little_uint16_t;
using boost::endian::little_uint32_t;
using boost::endian::little_uint64_t;

inline constexpr std::uint8_t kVersion = 2;
inline constexpr std::uint32_t kSectorSize = 512;

// Those from 0x4600 on are ours, and are never sent to a kernel.
enum MessageType : std::uint16_t {
  kSessionInfo = 0,
  kSessionInfoReply = 1,
  kOpen = 2,
  kOpenReply = 3,
  kIo = 4,
  kClose = 5,
  kOpenWithEvidence = 0x4600,
  kCloseKeepingClaim = 0x4601,
  kList = 0x4602,
  kQuerySize = 0x4603,
  kResizeNotice = 0x4604,  // A message from the server, not a request.
  kJoin = 0x4605,
  kThrottleNotice = 0x4606,  // A message too.
};

// Those from 0x80 on are ours.
enum Operation : std::uint8_t {
  kRead = 0,
  kWrite = 1,
  kFlush = 2,
  kDiscard = 3,
  kWriteZeroes = 5,
  kPrefetch = 0x80,
  kExtents = 0x81,
};

inline constexpr std::uint32_t kOperationMask = 0xff;
inline constexpr std::uint32_t kSync = 0x100, kFua = 0x200, kPreflush = 0x400, kNoUnmap = 0x800;
inline constexpr std::uint32_t kFastOnly = 1U << 31;  // Ours.

inline constexpr std::uint8_t kCacheHasFua = 1, kCacheIsVolatile = 2;

struct Header {
  little_uint16_t type = 0;
  little_uint16_t padding = 0;
};

struct SessionInfo {
  Header header{kSessionInfo};
  std::uint8_t version = kVersion;
  std::array<std::uint8_t, 31> reserved{};
};
static_assert(sizeof(SessionInfo) == 36);

struct Open {
  Header header{kOpen};
  AccessMode mode{};
  std::uint8_t reserved = 0;
  std::array<char, 255> name{};
  std::array<std::uint8_t, 3> padding{};
};
static_assert(sizeof(Open) == 264);

struct OpenReply {
  Header header{kOpenReply};
  little_uint32_t device = 0;
  little_uint64_t sectors = 0;
  little_uint32_t max_transfer_sectors = 0;
  little_uint32_t max_zero_sectors = 0;
  little_uint32_t max_discard_sectors = 0;
  little_uint32_t discard_granularity = 0;
  little_uint32_t discard_alignment = 0;
  little_uint16_t physical_block_size = 0;
  little_uint16_t logical_block_size = 0;
  little_uint16_t max_segments = 0;
  little_uint16_t secure_discard = 0;  // Anything else lets a user crash a kernel client.
  std::uint8_t rotational = 0;
  std::uint8_t cache_policy = 0;
  std::array<std::uint8_t, 10> reserved{};
};
static_assert(sizeof(OpenReply) == 56);

// kClose, kCloseKeepingClaim, kQuerySize and kThrottleNotice; and kList, with the index of the
// first export wanted.
struct NumberMessage {
  Header header;
  little_uint32_t number = 0;
};
static_assert(sizeof(NumberMessage) == 8);

struct IoMessage {
  Header header{kIo};
  little_uint32_t device = 0;
  little_uint64_t sector = 0;
  little_uint32_t operation = 0;  // With the flags.
  little_uint32_t length = 0;
  little_uint16_t priority = 0;
  little_uint16_t byte_in_sector = 0;  // Ours: a kernel leaves garbage here.
  little_uint32_t padding = 0;
};
static_assert(sizeof(IoMessage) == 32);

// Also takes the shorter form of a 32-bit kernel.
std::optional<IoMessage> parse_io(ConstBytes bytes);
// Nothing if the name is not terminated.
std::optional<std::string> name_of(const Open& open);

}  // namespace farblk::rnbd
