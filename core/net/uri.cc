#include "core/net/uri.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "core/text.h"
#include "farblk/error.h"

namespace farblk {
namespace {

constexpr auto npos = std::string_view::npos;

[[noreturn]] void reject(std::string_view text, std::string_view why) {
  throw Error(EINVAL, fmt::format("bad address '{}'", printable(text)), why,
              "write it like tcp://HOST:1234, rdma://HOST, tls://KEYNAME@HOST, verbs://HOST, "
              "nbd://[::1]:10809 or nbd+unix:///?socket=PATH");
}

std::string decode(std::string_view part, std::string_view whole) {
  auto text = percent_decode(part);
  if (!text) reject(whole, "% must be followed by two hexadecimal digits");
  if (text->find('\0') != npos) reject(whole, "it contains a zero byte");
  return std::move(*text);
}

std::string encode(std::string_view part, std::string_view also_plain) {
  return percent_encode(part, std::string("-._~").append(also_plain), HexCase::upper);
}

// Removes `separator` and all after it from `text`, and returns what came after it.
std::string_view cut_off(std::string_view& text, char separator) {
  const std::size_t at = text.find(separator);
  const std::string_view tail = at == npos ? std::string_view() : text.substr(at + 1);
  text = text.substr(0, at);
  return tail;
}

void parse_query(std::string_view query, std::string_view whole, Uri& uri) {
  for (std::string_view key : split(query, '&')) {
    const std::string_view value = cut_off(key, '=');
    if (!key.empty()) uri.query[decode(key, whole)] = decode(value, whole);
  }
}

void parse_authority(std::string_view authority, std::string_view whole, Uri& uri) {
  if (const std::size_t at = authority.rfind('@'); at != npos) {
    uri.user = decode(authority.substr(0, at), whole);
    authority.remove_prefix(at + 1);
  }
  std::string_view host = authority;
  std::size_t host_end = std::min(authority.find(':'), authority.size());
  if (authority.starts_with('[')) {
    const std::size_t bracket = authority.find(']');
    if (bracket == npos) reject(whole, "the ] is missing");
    host = authority.substr(1, bracket - 1);
    host_end = bracket + 1;
  } else if (std::ranges::count(authority, ':') > 1) {
    reject(whole, "an IPv6 address needs brackets");
  } else {
    host = authority.substr(0, host_end);
  }
  uri.host = decode(host, whole);
  if (const std::string_view rest = authority.substr(host_end); !rest.empty()) {
    const auto port = rest[0] == ':' ? parse_number(rest.substr(1)) : std::nullopt;
    if (!port || *port > UINT16_MAX) reject(whole, "the port must be a number from 0 to 65535");
    uri.port = static_cast<std::uint16_t>(*port);
  }
}

void parse_kernel_form(std::string_view text, std::string_view whole, Uri& uri) {
  uri.scheme = "rdma";
  uri.port = kSessionSchemes.front().port;
  const std::string_view prefix = text.substr(0, text.find(':') + 1);
  if (prefix == "gid:") uri.query["gid"] = "";
  const auto address = [&](std::string_view part) {
    if (!part.starts_with(prefix) || part.size() == prefix.size()) {
      reject(whole, "each address must be ip:ADDRESS, or each gid:GID");
    }
    return std::string(part.substr(prefix.size()));
  };
  if (const std::size_t at = text.find_first_of("@,"); at != npos) {
    uri.query["src"] = address(text.substr(0, at));
    text.remove_prefix(at + 1);
  }
  uri.host = address(text);
}

}  // namespace

Uri Uri::parse(std::string_view text) {
  std::array<Scheme, kSessionSchemes.size() + kNbdSchemes.size()> schemes;
  std::ranges::copy(kNbdSchemes, std::ranges::copy(kSessionSchemes, schemes.begin()).out);
  return parse(text, schemes);
}

Uri Uri::parse(std::string_view text, std::span<const Scheme> schemes) {
  if (text.find('\0') != npos) reject(text, "it contains a zero byte");
  Uri uri;
  std::string_view rest = text;
  parse_query(cut_off(rest, '?'), text, uri);
  if (rest.starts_with("ip:") || rest.starts_with("gid:")) {
    parse_kernel_form(rest, text, uri);
    return uri;
  }
  const std::size_t scheme_end = rest.find("://");
  if (scheme_end == npos) reject(text, "it has no scheme");
  uri.scheme = to_lower(rest.substr(0, scheme_end));
  const auto scheme = std::ranges::find(schemes, uri.scheme, &Scheme::name);
  if (scheme == schemes.end()) {
    std::string known;
    for (const Scheme& one : schemes)
      known += fmt::format("{}{}", known.empty() ? "" : ", ", one.name);
    reject(text, fmt::format("its scheme is unknown here ({} are known)", known));
  }
  uri.port = scheme->port;
  rest.remove_prefix(scheme_end + 3);
  uri.path = decode(cut_off(rest, '/'), text);
  parse_authority(rest, text, uri);

  if (uri.is_unix() && uri.value("socket").empty()) reject(text, "?socket=PATH is missing");
  if (uri.scheme == "nbd" && uri.host.empty()) uri.host = "localhost";  // As the NBD spec says.
  if (!uri.is_unix() && uri.host.empty()) reject(text, "the host is missing");
  if (!uri.is_nbd() && !uri.is_nvme() && !uri.path.empty())
    reject(text, "only NBD and NVMe addresses name an export");
  return uri;
}

std::string Uri::to_string() const {
  std::string text = scheme + "://";
  if (!user.empty()) text += encode(user, "") + "@";
  if (!is_unix()) {
    const bool is_ipv6 = host.find(':') != npos;
    text += is_ipv6 ? "[" + encode(host, ":") + "]" : encode(host, "");
    text += ":" + std::to_string(port);
  }
  if (!path.empty() || is_unix()) text += "/";
  return text + format_path_and_query(path, query, "/");
}

std::pair<std::string, Uri::Query> Uri::parse_path_and_query(std::string_view text,
                                                             std::string_view whole) {
  Uri parts;
  parse_query(cut_off(text, '?'), whole, parts);
  return {decode(text, whole), std::move(parts.query)};
}

std::string Uri::format_path_and_query(std::string_view path, const Query& query,
                                       std::string_view plain_in_path) {
  std::string text = encode(path, plain_in_path);
  char separator = '?';
  for (const auto& [key, setting] : query) {
    text += separator + encode(key, "");
    if (!setting.empty()) text += "=" + encode(setting, "/:");
    separator = '&';
  }
  return text;
}

std::string Uri::value(const std::string& key) const {
  const auto found = query.find(key);
  return found == query.end() ? "" : found->second;
}

void Uri::allow_only(std::initializer_list<std::string_view> keys) const {
  for (const auto& [key, setting] : query) {
    if (std::ranges::find(keys, key) != keys.end()) continue;
    std::string known;
    for (const std::string_view name : keys) known.append(known.empty() ? "" : ", ").append(name);
    throw Error(EINVAL, fmt::format("bad address '{}'", to_string()),
                fmt::format("'{}' is not an option here", printable(key)),
                known.empty() ? "remove it" : "the options are " + known);
  }
}

bool is_address(const std::string& target) {
  const std::size_t scheme_end = target.find("://");
  return scheme_end != std::string::npos && scheme_end < target.find('/');
}

}  // namespace farblk
