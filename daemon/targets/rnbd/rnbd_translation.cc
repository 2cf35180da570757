#include "daemon/targets/rnbd/rnbd_translation.h"

#include <algorithm>

namespace farblk {

int translate_io(const rnbd::IoMessage& message, bool is_write, Bytes data, bool from_farblk,
                 Io& io) {
  const std::uint32_t flags = message.operation;
  const std::uint32_t byte_in_sector = from_farblk ? message.byte_in_sector.value() : 0;
  const bool wraps = message.sector > INT64_MAX / rnbd::kSectorSize;
  io.offset = wraps ? UINT64_MAX : message.sector * rnbd::kSectorSize + byte_in_sector;
  io.length = message.length;
  io.data = data.data();
  io.fua = (flags & rnbd::kFua) != 0;
  io.no_hole = (flags & rnbd::kNoUnmap) != 0;
  io.fast_only = from_farblk && (flags & rnbd::kFastOnly) != 0;

  const auto as = [&](IoKind kind, bool is_well_formed) {
    io.kind = kind;
    return is_well_formed ? 0 : EINVAL;
  };
  switch (flags & rnbd::kOperationMask) {
    case rnbd::kRead:
      return as(IoKind::read, !is_write && data.size() == io.length);
    case rnbd::kWrite:
      if (io.length == 0 && (flags & (rnbd::kFua | rnbd::kPreflush)) != 0) {
        return as(IoKind::flush, data.empty());
      }
      return as(IoKind::write, is_write && data.size() == io.length);
    case rnbd::kFlush:
      return as(IoKind::flush, data.empty());
    case rnbd::kDiscard:
      return as(IoKind::trim, data.empty());
    case rnbd::kWriteZeroes:
      // Up to Linux 5.17 this is WRITE_SAME, with a block to repeat.
      if (is_write && !is_all_zero(data)) return EOPNOTSUPP;
      return as(IoKind::zero, is_write || data.empty());
    case rnbd::kPrefetch:
      return as(IoKind::prefetch, from_farblk && data.empty());
    case rnbd::kExtents:
      return as(IoKind::extents, from_farblk && !is_write && data.size() == kExtensionReplySize);
    default:
      return EOPNOTSUPP;
  }
}

int status_of_disk_error(int error) {
  return error == ECONNRESET || error == ENOTCONN || error == ESHUTDOWN ? EIO : error;
}

OpenReply open_reply_for(const Terms& terms) {
  return {.geometry = terms.geometry,
          .disk_id = terms.disk_id,
          .cache_epoch = terms.cache_epoch,
          .generation = terms.generation,
          .allows_replay = terms.allows_replay,
          .writes_are_durable = terms.writes_are_durable,
          .has_gateways = terms.has_other_servers};
}

OpenReply open_reply_for(const Denial& denial) {
  const auto with = [&](std::uint16_t error) {
    return OpenReply{.error = error, .reason = denial.reason};
  };
  switch (denial.kind) {
    case Denial::Kind::unknown_export:
      return with(ENOENT);
    case Denial::Kind::unavailable:
      return with(ENOMEDIUM);
    case Denial::Kind::try_again:
      return with(EAGAIN);
    case Denial::Kind::read_only:
      return with(EROFS);
    case Denial::Kind::held_by_another:
      return with(EBUSY);
    case Denial::Kind::cannot_resume:
      break;
  }
  return with(ESTALE);
}

rnbd::OpenReply kernel_open_reply(const OpenReply& reply, const Limits& limits) {
  constexpr std::uint32_t kLargestBlock = 32 << 10;  // The fields have 16 bits.
  constexpr std::uint16_t kSegments = 128;
  const Geometry& geometry = reply.geometry;
  const std::uint32_t logical = std::max(geometry.block_size, rnbd::kSectorSize);
  const std::uint32_t physical =
      std::max(std::min(geometry.preferred_block_size, kLargestBlock), logical);
  return {.device = reply.device,
          .sectors = geometry.size / rnbd::kSectorSize,
          .max_transfer_sectors = limits.max_io_size / rnbd::kSectorSize,
          .max_zero_sectors = kMaxRange / rnbd::kSectorSize,
          .max_discard_sectors = kMaxRange / rnbd::kSectorSize,
          .discard_granularity = physical,
          .physical_block_size = static_cast<std::uint16_t>(physical),
          .logical_block_size = static_cast<std::uint16_t>(logical),
          .max_segments = kSegments,
          .rotational = static_cast<std::uint8_t>(geometry.rotational),
          .cache_policy = rnbd::kCacheHasFua | rnbd::kCacheIsVolatile};
}

}  // namespace farblk
