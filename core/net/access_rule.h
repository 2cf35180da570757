// Who may use a disk: the options allow= and allow-ro=.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "farblk/types.h"

namespace farblk {

class AccessRule {
 public:
  // ADDRESS[/BITS], psk:NAME, cert:NAME, nqn:HOSTNQN, any, local, unix, default or none. Throws
  // otherwise.
  explicit AccessRule(std::string text);

  bool matches(const Peer& peer) const;
  const std::string& text() const { return text_; }
  bool operator==(const AccessRule&) const = default;

 private:
  enum class Kind : std::uint8_t { network, identity, nqn, any, local, unix_socket, trusted, none };

  bool has_address(const std::string& text) const;

  std::string text_;
  Kind kind_ = Kind::network;
  std::array<std::uint8_t, 16> network_{};  // IPv4 in its IPv6-mapped form.
  unsigned prefix_bits_ = 0;
};

enum class Right : std::uint8_t { none, read, write };

struct AccessRules {
  std::vector<AccessRule> writers, readers;

  // Adds the rules of a list with commas between them.
  void add(Right right, std::string_view list);
  bool empty() const { return writers.empty() && readers.empty(); }
  // Without any rule, only those may write who have proved something: root and our own user on this
  // machine, whoever a Unix socket's permissions let in, and the peers of TLS.
  Right right_of(const Peer& peer) const;
  bool operator==(const AccessRules&) const = default;
};

// For the log: such as "127.0.0.1 (user 1000)".
std::string describe_peer(const Peer& peer);
// The narrowest rule that admits it.
std::string rule_for(const Peer& peer);

}  // namespace farblk
