// The checksums of kFeatureChecksum, the same on every link.
#pragma once

#include "core/system.h"
#include "transport/link.h"

namespace farblk {

inline std::uint32_t checksum_of_word(std::uint64_t word, std::uint32_t previous) {
  std::array<std::byte, sizeof word> bytes{};
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(word >> (8 * i));
  return crc32c(bytes, previous);
}

inline std::uint32_t request_checksum(const LinkRequest& request) {
  const bool is_write = request.direction == Direction::write;
  const std::uint64_t shape =
      request.slot | std::uint64_t{is_write} << 16 | std::uint64_t{request.data.size()} << 32;
  const std::uint32_t sum = crc32c(request.header, checksum_of_word(shape, 0));
  return is_write ? crc32c(request.data, sum) : sum;
}

// Continues the request's, so that a response cannot pass for another request's.
inline std::uint32_t response_checksum(const LinkRequest& request, int status) {
  const std::uint32_t sum = checksum_of_word(status, request.checksum);
  return request.direction == Direction::read && status == 0 ? crc32c(request.data, sum) : sum;
}

}  // namespace farblk
