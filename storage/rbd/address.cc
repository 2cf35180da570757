#include "storage/rbd/address.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>

#include "core/net/uri.h"
#include "core/text.h"
#include "farblk/error.h"

namespace farblk::rbd {
namespace {

constexpr std::string_view kScheme = "rbd://";

}  // namespace

bool Address::is_meant(const std::string& text) {
  return strncasecmp(text.c_str(), kScheme.data(), kScheme.size()) == 0;
}

Address Address::parse(const std::string& text) {
  const auto reject = [&](std::string_view why) {
    throw Error(EINVAL, fmt::format("bad address '{}'", printable(text)), why,
                "write it like rbd://POOL/IMAGE or rbd://POOL/NAMESPACE/IMAGE?conf=FILE&user=NAME");
  };
  if (!is_meant(text)) reject("its scheme is not rbd");
  auto [path, query] =
      Uri::parse_path_and_query(std::string_view(text).substr(kScheme.size()), text);
  const std::size_t at = std::min(path.find('@'), path.size());
  const auto parts = split(std::string_view(path).substr(0, at), '/');
  if (parts.size() < 2 || parts.size() > 3) reject("it must name a pool and an image");
  if (std::ranges::any_of(parts, &std::string_view::empty) || at + 1 == path.size())
    reject("a name in it is empty");
  Address address{.pool = std::string(parts.front()),
                  .name_space = std::string(parts.size() == 3 ? parts[1] : ""),
                  .image = std::string(parts.back()),
                  .snapshot = path.substr(std::min(at + 1, path.size()))};
  for (const auto& [key, value] : query) {
    if (key != "conf" && key != "user")
      reject(fmt::format("'{}' is not an option", printable(key)));
    if (value.empty()) reject(fmt::format("'{}' has no value", key));
    (key == "conf" ? address.conf : address.user) = value;
  }
  if (!address.conf.empty() && !address.conf.starts_with('/'))
    reject("conf= must be an absolute path");
  // Ceph's own tools take both forms.
  while (address.user.starts_with("client.")) address.user.erase(0, address.user.find('.') + 1);
  return address;
}

std::string Address::to_string() const {
  std::map<std::string, std::string> query;
  if (!conf.empty()) query["conf"] = conf;
  if (!user.empty()) query["user"] = user;
  const std::string path = pool + "/" + (name_space.empty() ? "" : name_space + "/") + image +
                           (snapshot.empty() ? "" : "@" + snapshot);
  return std::string(kScheme) + Uri::format_path_and_query(path, query, "/@");
}

}  // namespace farblk::rbd
