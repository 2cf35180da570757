#include "core/net/access_rule.h"

#include <arpa/inet.h>
#include <fmt/format.h>

#include <algorithm>
#include <optional>

#include "core/net/local_peer.h"
#include "core/text.h"

namespace farblk {
namespace {

using IpAddress = std::array<std::uint8_t, 16>;
constexpr std::string_view kNqnRule = "nqn:";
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
              "expected a network such as 192.0.2.0/24 or 2001:db8::/32, psk:NAME, cert:NAME, "
              "nqn:HOSTNQN, any, local, unix, default or none");
}

bool is_on_unix_socket(const Peer& peer) { return peer.address == "local"; }

bool is_trusted_by_default(const Peer& peer) {
  return is_on_unix_socket(peer) || !peer.identity.empty() || is_root_or_own_user(peer.user);
}

}  // namespace

AccessRule::AccessRule(std::string text) : text_(std::move(text)) {
  constexpr std::array<std::pair<std::string_view, Kind>, 5> kWords{{{"any", Kind::any},
                                                                     {"local", Kind::local},
                                                                     {"unix", Kind::unix_socket},
                                                                     {"default", Kind::trusted},
                                                                     {"none", Kind::none}}};
  if (text_ == "anyone") text_ = "any";
  for (const auto& [word, kind] : kWords) {
    if (text_ != word) continue;
    kind_ = kind;
    return;
  }
  if (text_.starts_with("psk:") || text_.starts_with("cert:")) {
    if (text_.ends_with(':')) reject_rule(text_);
    kind_ = Kind::identity;
    return;
  }
  if (text_.starts_with(kNqnRule)) {
    if (!text_.substr(kNqnRule.size()).starts_with("nqn.")) reject_rule(text_);
    kind_ = Kind::nqn;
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
  switch (kind_) {
    case Kind::network:
      return has_address(peer.address);
    case Kind::identity:
      return peer.identity == text_;
    case Kind::nqn:
      return peer.nqn == std::string_view(text_).substr(kNqnRule.size());
    case Kind::any:
      return true;
    case Kind::local:
      return is_on_unix_socket(peer) || peer.is_on_this_machine;
    case Kind::unix_socket:
      return is_on_unix_socket(peer);
    case Kind::trusted:
      return is_trusted_by_default(peer);
    case Kind::none:
      break;
  }
  return false;
}

bool AccessRule::has_address(const std::string& text) const {
  const auto address = parse_ip(std::string_view(text).substr(0, text.find('%')));
  if (!address) return false;
  // An IPv6 network such as ::/0 admits no IPv4 peer.
  if (is_ipv4(*address) && prefix_bits_ < kMappedPrefixBits) return false;
  return share_prefix(*address, network_, prefix_bits_);
}

void AccessRules::add(Right right, std::string_view list) {
  for (const std::string_view text : split(list, ',')) {
    AccessRule rule{std::string(trim(text))};
    if (right == Right::write) {
      writers.push_back(std::move(rule));
    } else if (rule.text() != "none") {
      readers.push_back(std::move(rule));
    }
  }
}

Right AccessRules::right_of(const Peer& peer) const {
  const auto admits = [&](const AccessRule& rule) { return rule.matches(peer); };
  if (empty() ? is_trusted_by_default(peer) : std::ranges::any_of(writers, admits))
    return Right::write;
  return std::ranges::any_of(readers, admits) ? Right::read : Right::none;
}

std::string describe_peer(const Peer& peer) {
  if (!peer.identity.empty()) return fmt::format("{} ({})", peer.address, peer.identity);
  if (peer.user != Peer::kUnknownUser) return fmt::format("{} (user {})", peer.address, peer.user);
  return peer.is_on_this_machine ? peer.address + " (an unknown user)" : peer.address;
}

std::string rule_for(const Peer& peer) {
  if (!peer.identity.empty()) return peer.identity;
  if (is_on_unix_socket(peer)) return "unix";
  const std::string_view address = peer.address;
  return std::string(
      address.substr(0, address.find('%')).substr(address.starts_with("gid:") ? 4 : 0));
}

}  // namespace farblk
