#include "daemon/access_rule.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "core/text.h"

namespace farblk {
namespace {

using IpAddress = std::array<std::uint8_t, 16>;
constexpr unsigned kAddressBits = 128;
constexpr unsigned kMappedPrefixBits = 96;
constexpr IpAddress kMappedPrefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

std::optional<IpAddress> parse_ip(std::string_view text) {
  if (text.starts_with("gid:")) text.remove_prefix(4);  // A GID has the form of an IPv6 address.
  const std::string plain(text);
  IpAddress address = kMappedPrefix;
  if (inet_pton(AF_INET, plain.c_str(), &address[kMappedPrefixBits / 8]) == 1) return address;
  if (inet_pton(AF_INET6, plain.c_str(), address.data()) == 1) return address;
  return std::nullopt;
}

bool share_prefix(const IpAddress& first, const IpAddress& second, unsigned bits) {
  for (unsigned bit = 0; bit < bits; ++bit) {
    if (((first[bit / 8] ^ second[bit / 8]) & (0x80U >> (bit % 8))) != 0) return false;
  }
  return true;
}

bool is_ipv4(const IpAddress& address) {
  return share_prefix(address, kMappedPrefix, kMappedPrefixBits);
}

[[noreturn]] void reject_rule(std::string_view text) {
  throw Error(EINVAL, fmt::format("bad access rule '{}'", printable(text)),
              "expected a network such as 192.0.2.0/24 or 2001:db8::/32, local, psk:NAME or "
              "cert:NAME");
}

}  // namespace

AccessRule::AccessRule(std::string text) : text_(std::move(text)) {
  if (text_ == "local") {
    kind_ = Kind::unix_socket;
    return;
  }
  if (text_.starts_with("psk:") || text_.starts_with("cert:")) {
    if (text_.ends_with(':')) reject_rule(text_);
    kind_ = Kind::identity;
    return;
  }
  const std::size_t slash = text_.find('/');
  const auto network = parse_ip(std::string_view(text_).substr(0, slash));
  const unsigned implied = text_.find(':') == std::string::npos ? kMappedPrefixBits : 0;
  const auto bits =
      slash == std::string::npos ? kAddressBits - implied : parse_number(text_.substr(slash + 1));
  if (!network || !bits || *bits > kAddressBits - implied) reject_rule(text_);
  network_ = *network;
  prefix_bits_ = implied + static_cast<unsigned>(*bits);
}

bool AccessRule::matches(const Peer& peer) const {
  if (kind_ == Kind::identity) return peer.identity == text_;
  if (kind_ == Kind::unix_socket) return peer.address == "local";
  const auto address = parse_ip(std::string_view(peer.address).substr(0, peer.address.find('%')));
  if (!address) return false;
  // An IPv6 network such as ::/0 admits no IPv4 peer.
  if (is_ipv4(*address) && prefix_bits_ < kMappedPrefixBits) return false;
  return share_prefix(*address, network_, prefix_bits_);
}

bool admits(const std::vector<AccessRule>& rules, const Peer& peer) {
  return rules.empty() ||
         std::ranges::any_of(rules, [&](const AccessRule& rule) { return rule.matches(peer); });
}

}  // namespace farblk
