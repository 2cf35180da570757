#include "transport/rdma/fabric_options.h"

#include <fmt/format.h>

#include <bit>

#include "core/text.h"

namespace farblk::rdma {
namespace {

using verbs_exchange::kLongestAckTimeout;

[[noreturn]] void reject_option(const Uri& uri, const std::string& key, std::string_view expected) {
  throw Error(EINVAL, fmt::format("bad address '{}'", uri.to_string()),
              fmt::format("{} must be {}", key, expected));
}

std::optional<std::uint64_t> number_option(const Uri& uri, const std::string& key,
                                           std::string_view expected,
                                           bool (*is_allowed)(std::uint64_t)) {
  if (!uri.query.contains(key)) return std::nullopt;
  const std::string text = uri.value(key);
  const bool is_hex = text.starts_with("0x") || text.starts_with("0X");
  const auto number = is_hex ? parse_number(text.substr(2), 16) : parse_number(text);
  if (!number || !is_allowed(*number)) reject_option(uri, key, expected);
  return number;
}

std::uint8_t shortest_code_for(Duration time, std::uint8_t least) {
  std::uint8_t code = least;
  while (code < kLongestAckTimeout && time_of_ack_timeout(code) < time) ++code;
  return code;
}

// A bare number is the code, as in every other RDMA program.
std::optional<std::uint8_t> ack_timeout_option(const Uri& uri) {
  const std::string key = "ack-timeout";
  constexpr std::string_view kExpected =
      "a time such as 250ms or 4s, or an adapter's code from 1 to 31";
  if (!uri.value(key).ends_with('s')) {
    return number_option(uri, key, kExpected, [](std::uint64_t code) {
      return code >= 1 && code <= kLongestAckTimeout;
    });
  }
  const auto time = parse_seconds(uri.value(key));
  if (!time || time->count() == 0 || *time > std::chrono::hours(2)) {
    reject_option(uri, key, kExpected);
  }
  return shortest_code_for(*time, 1);
}

}  // namespace

FabricOptions FabricOptions::of(const Uri& uri) {
  using N = std::uint64_t;
  return {.tos = number_option(uri, "tos", "from 0 to 255, which is the DSCP times 4 plus ECN bits",
                               [](N tos) { return tos <= UINT8_MAX; }),
          .service_level =
              number_option(uri, "sl", "from 0 to 15",
                            [](N level) { return level <= verbs_exchange::kLastServiceLevel; }),
          .ack_timeout = ack_timeout_option(uri),
          .partition_key = number_option(uri, "pkey", "a partition's key, such as 0x8001",
                                         [](N key) { return key <= 0xFFFF && key % 0x8000 != 0; }),
          .mtu = number_option(uri, "mtu", "256, 512, 1024, 2048 or 4096", [](N bytes) {
            return bytes >= 256 && bytes <= 4096 && std::has_single_bit(bytes);
          })};
}

verbs_exchange::Traffic FabricOptions::applied_to(verbs_exchange::Traffic traffic) const {
  return {.tos = tos.value_or(traffic.tos),
          .service_level = service_level.value_or(traffic.service_level),
          .ack_timeout = ack_timeout.value_or(traffic.ack_timeout),
          .partition_key = partition_key.value_or(traffic.partition_key)};
}

Duration time_of_ack_timeout(std::uint8_t code) { return Duration(std::int64_t{4096} << code); }

std::uint8_t ack_timeout_for(Duration path_timeout) {
  constexpr int kTries = 8;
  constexpr std::uint8_t kLeast =
      14;  // 67 ms. Much less, and a busy fabric looks like a lossy one.
  return shortest_code_for(path_timeout / kTries, kLeast);
}

}  // namespace farblk::rdma
