#include "nvme/subsystem_name.h"

#include <fmt/format.h>

#include "core/system.h"
#include "core/text.h"

namespace farblk::nvme {
namespace {

constexpr std::string_view kNqnPrefix = "nqn.2027-01.farblk:";
constexpr std::size_t kLongestName = 160;  // An NQN has at most 223 bytes.
constexpr char kAbbreviation = '~';

}  // namespace

std::string SubsystemName::nqn() const {
  std::string name = percent_encode(export_name, "-_.@", HexCase::upper);
  if (name.size() > kLongestName)
    name = fmt::format("{}{:016x}", kAbbreviation, crc64(bytes_of(export_name)));
  return fmt::format("{}{}:{:016x}{}", kNqnPrefix, name, identity,
                     rollbacks == 0 ? "" : fmt::format(".{}", rollbacks));
}

std::optional<SubsystemName> SubsystemName::parse(std::string_view nqn) {
  if (!nqn.starts_with(kNqnPrefix)) return std::nullopt;
  const auto parts = split(nqn.substr(kNqnPrefix.size()), ':');
  if (parts.size() != 2) return std::nullopt;
  const std::size_t dot = parts[1].find('.');
  const bool is_abbreviated = parts[0].starts_with(kAbbreviation);
  const auto name = is_abbreviated ? "" : percent_decode(parts[0]);
  const auto identity = parse_number(parts[1].substr(0, dot), 16);
  const auto rollbacks = dot == std::string_view::npos ? 0 : parse_number(parts[1].substr(dot + 1));
  if (!name || !identity || !rollbacks) return std::nullopt;
  const SubsystemName parsed{*name, *identity, *rollbacks};
  // With two spellings, a host would take one disk for two.
  return is_abbreviated || parsed.nqn() == nqn ? std::optional(parsed) : std::nullopt;
}

}  // namespace farblk::nvme
