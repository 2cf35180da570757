#include "protocol/rnbd.h"

#include <algorithm>

namespace farblk::rnbd {

std::optional<IoMessage> parse_io(ConstBytes bytes) {
  if (bytes.size() >= sizeof(IoMessage)) return wire_load<IoMessage>(bytes);
  if (bytes.size() < offsetof(IoMessage, padding)) return std::nullopt;
  std::array<std::byte, sizeof(IoMessage)> whole{};
  std::ranges::copy(bytes, whole.begin());
  return wire_load<IoMessage>(whole);
}

std::optional<std::string> name_of(const Open& open) {
  const auto* end = std::ranges::find(open.name, '\0');
  if (end == open.name.end()) return std::nullopt;
  return std::string(open.name.begin(), end);
}

}  // namespace farblk::rnbd
