#include "nbd/wire.h"

#include <optional>

namespace farblk::nbd {
namespace {

// The protocol's own numbers, which are not those of every architecture.
constexpr std::uint32_t kWirePerm = 1, kWireIo = 5, kWireNoMemory = 12, kWireInvalid = 22,
                        kWireNoSpace = 28, kWireNotSupported = 95;

struct CommandRule {
  IoKind kind;
  std::uint16_t flags = 0;  // Beside FUA, which every command must accept.
};

std::optional<CommandRule> rule_for(Command command, const Features& features) {
  switch (command) {
    case Command::read:
      return CommandRule{IoKind::read, features.structured_replies ? kFlagDf : std::uint16_t{0}};
    case Command::write:
      return CommandRule{IoKind::write};
    case Command::flush:
      return CommandRule{IoKind::flush};
    case Command::trim:
      return CommandRule{IoKind::trim};
    case Command::cache:
      return CommandRule{IoKind::prefetch};
    case Command::write_zeroes:
      return CommandRule{IoKind::zero, kFlagNoHole | kFlagFastZero};
    case Command::block_status:
      if (features.block_status || features.bitmaps != 0)
        return CommandRule{IoKind::extents, kFlagOneExtent};
      break;
    case Command::disconnect:
      break;
  }
  return std::nullopt;
}

}  // namespace

std::uint16_t transmission_flags(const Geometry& geometry, const Features& features) {
  // Multi-conn holds because a flush covers the whole disk, whichever connection wrote to it.
  std::uint16_t flags = kHasFlags | kSendFlush | kSendFua | kMultiConn | kSendCache;
  flags |= geometry.read_only ? kReadOnly : kSendTrim | kSendZeroes | kSendFastZero;
  if (geometry.rotational) flags |= kRotational;
  if (features.structured_replies) flags |= kSendDf;
  return flags;
}

int decode_request(const RequestHeader& header, const Geometry& geometry, const Features& features,
                   Io& io) {
  const std::uint16_t flags = header.flags;
  const auto rule = rule_for(static_cast<Command>(header.command.value()), features);
  io.kind = rule ? rule->kind : IoKind::flush;
  io.fua = (flags & kFlagFua) != 0 && modifies(io.kind);
  io.no_hole = (flags & kFlagNoHole) != 0;
  io.fast_only = (flags & kFlagFastZero) != 0;
  io.offset = header.offset;
  io.length = header.length;
  if (!rule || (flags & ~(rule->flags | kFlagFua)) != 0) return EINVAL;
  if (io.kind == IoKind::flush && (io.offset != 0 || io.length != 0)) return EINVAL;
  return validate(io, geometry);
}

// Never ESHUTDOWN: that tells a client to disconnect.
std::uint32_t to_wire_error(int error, const Io& io) {
  switch (error) {
    case 0:
      return 0;
    case EPERM:
    case EACCES:
    case EROFS:
      return kWirePerm;
    case ENOMEM:
      return kWireNoMemory;
    case EINVAL:
      return kWireInvalid;
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return kWireNoSpace;
    case ENOTSUP:
      return io.kind == IoKind::zero && io.fast_only ? kWireNotSupported : kWireIo;
    default:
      return kWireIo;
  }
}

int from_wire_error(std::uint32_t error) {
  switch (error) {
    case 0:
      return 0;
    case kWirePerm:
      return EPERM;
    case kWireNoMemory:
      return ENOMEM;
    case kWireInvalid:
      return EINVAL;
    case kWireNoSpace:
      return ENOSPC;
    case kWireNotSupported:
      return ENOTSUP;
    default:
      return EIO;
  }
}

}  // namespace farblk::nbd
