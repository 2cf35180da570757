// Who may see an export: the allow= option.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "farblk/types.h"

namespace farblk {

class AccessRule {
 public:
  // ADDRESS[/BITS], "local" for Unix sockets, psk:NAME or cert:NAME. Throws otherwise.
  explicit AccessRule(std::string text);

  bool matches(const Peer& peer) const;
  const std::string& text() const { return text_; }
  bool operator==(const AccessRule&) const = default;

 private:
  enum class Kind : std::uint8_t { network, unix_socket, identity };

  std::string text_;
  Kind kind_ = Kind::network;
  std::array<std::uint8_t, 16> network_{};  // IPv4 in its IPv6-mapped form.
  unsigned prefix_bits_ = 0;
};

// No rules admit everyone; otherwise one must match.
bool admits(const std::vector<AccessRule>& rules, const Peer& peer);

}  // namespace farblk
