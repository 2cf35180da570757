#include <fmt/format.h>

#include "core/text.h"
#include "farblk/types.h"

namespace farblk {

std::string BufferDescriptor::token() const {
  return fmt::format("{:016x}:{:08x}:{:08x}", address, length, key);
}

std::optional<BufferDescriptor> BufferDescriptor::parse(std::string_view token) {
  const auto parts = split(token, ':');
  if (parts.size() != 3) return std::nullopt;
  const auto start = parse_number(parts[0], 16);
  const auto size = parse_number(parts[1], 16);
  const auto access = parse_number(parts[2], 16);
  if (!start || !size || !access || *size > UINT32_MAX || *access > UINT32_MAX) return std::nullopt;
  return BufferDescriptor{.address = *start,
                          .length = static_cast<std::uint32_t>(*size),
                          .key = static_cast<std::uint32_t>(*access)};
}

}  // namespace farblk
