#include "client/kernel_syntax.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "client/mapping/frontend_choice.h"
#include "client/remote/queue_account.h"
#include "core/net/uri.h"
#include "core/text.h"
#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

struct PolicyName {
  std::string_view name, letters;
};
// In the order of Policy, which is also the kernel's.
constexpr std::array<PolicyName, 3> kPolicyNames{
    {{"round-robin", "RR"}, {"min-inflight", "MI"}, {"min-latency", "ML"}}};
constexpr std::array<std::string_view, 3> kAccessModeNames{"ro", "rw", "migration"};

[[noreturn]] void reject_map_line(int code, std::string_view why, std::string_view fix = {}) {
  throw Error(code, "cannot map", why, fix);
}

void apply_map_word(std::string_view key, const std::string& value, MappingOptions& options) {
  if (key == "sessname") {
    check_session_name(value);
    options.session.session_name = value;
  } else if (key == "device_path") {
    options.export_name = value;
  } else if (key == "path") {
    options.session.paths.push_back(parse_path(value, options.destination_port));
  } else if (key == "dest_port") {
    options.destination_port = static_cast<std::uint16_t>(to_number(value, 0, UINT16_MAX));
  } else if (key == "access_mode") {
    options.mode = parse_access_mode(value);
  } else if (key == "nr_poll_queues") {
    if (value != "-1") to_number(value, 0, UINT16_MAX);  // We have no such queues to count.
  } else if (key == "name") {
    options.name = value;
  } else if (key == "nbd") {
    options.nbd_uri = value;
  } else if (key == "device") {
    options.device = value;
  } else if (key == "vhost") {
    options.vhost_socket = value;
  } else if (key == "socket_group") {
    options.socket_access.group = value;
  } else if (key == "socket_mode") {
    options.socket_access.mode = parse_socket_mode(value);
  } else if (key == "allow" || key == "allow_ro") {
    options.access.add(key == "allow" ? Right::write : Right::read, value);
  } else if (key == "serial") {
    options.serial = value;
  } else if (key == "queues") {
    options.queues = parse_queue_count(value);
  } else if (key == "replay_memory") {
    options.replay.memory = parse_replay_memory(value);
  } else if (key == "idle_flush") {
    options.replay.idle_flush = parse_idle_flush(value);
  } else {
    const auto meant = likely_meant(
        key, {"sessname", "device_path", "path", "dest_port", "access_mode", "nr_poll_queues",
              "name", "nbd", "device", "vhost", "socket_group", "socket_mode", "allow", "allow_ro",
              "serial", "queues", "replay_memory", "idle_flush"});
    reject_map_line(EINVAL, fmt::format("unknown option '{}'", printable(key)),
                    meant ? fmt::format("did you mean '{}'?", *meant)
                          : "reading the attribute shows the options");
  }
}

}  // namespace

Policy parse_policy(std::string_view text) {
  const std::string word = to_lower(text);
  for (std::size_t i = 0; i < kPolicyNames.size(); ++i) {
    const auto [name, letters] = kPolicyNames[i];
    if (word == name || word == to_lower(letters) || word == std::to_string(i)) {
      return static_cast<Policy>(i);
    }
  }
  throw Error(EINVAL, fmt::format("bad policy '{}'", printable(text)),
              "expected round-robin, min-inflight or min-latency");
}

std::string describe_policy(Policy policy) {
  const auto number = static_cast<std::size_t>(policy);
  return fmt::format("{} ({}: {})", kPolicyNames[number].name, kPolicyNames[number].letters,
                     number);
}

std::string_view access_mode_name(AccessMode mode) {
  return kAccessModeNames[static_cast<std::size_t>(mode)];
}

AccessMode parse_access_mode(std::string_view text) {
  const auto* found = std::ranges::find(kAccessModeNames, text);
  if (found == kAccessModeNames.end()) {
    throw Error(EINVAL, fmt::format("bad access mode '{}'", printable(text)),
                "expected ro, rw or migration");
  }
  return static_cast<AccessMode>(found - kAccessModeNames.begin());
}

std::uint32_t parse_queue_count(const std::string& text) {
  return static_cast<std::uint32_t>(to_number(text, 1, kMostMappingQueues));
}

std::size_t parse_replay_memory(const std::string& text) {
  const std::uint64_t size = to_size(text, 0, std::uint64_t{16} << 30);
  if (size == 0 || size >= 64 << 10) return size;
  throw Error(EINVAL, fmt::format("bad size '{}'", printable(text)),
              "expected 0, or at least 64K; write a unit, as in 64M");
}

std::chrono::milliseconds parse_idle_flush(const std::string& text) {
  const std::chrono::milliseconds time = to_duration(text);
  if (time <= std::chrono::hours(24)) return time;
  throw Error(EINVAL, fmt::format("bad time '{}'", printable(text)), "expected at most a day");
}

mode_t parse_socket_mode(std::string_view text) {
  const auto mode = parse_number(text, 8);
  if (mode && *mode <= 0777) return *mode;
  throw Error(EINVAL, fmt::format("bad mode '{}'", printable(text)),
              "expected octal digits, such as 660");
}

void check_session_name(std::string_view name) {
  if (name.empty() || name.size() > kMaxNameSize || name.find_first_of("/.") != name.npos) {
    throw Error(EINVAL, fmt::format("bad session name '{}'", printable(name)),
                fmt::format("expected 1 to {} bytes without / or .", kMaxNameSize));
  }
}

std::string parse_path(std::string_view text, std::uint16_t port) {
  const bool is_uri = text.find("://") != std::string_view::npos;
  if (!is_uri && !text.starts_with("ip:") && !text.starts_with("gid:")) {
    throw Error(EPROTONOSUPPORT, fmt::format("bad path '{}'", printable(text)),
                "expected tcp://HOST, rdma://HOST, tls://HOST, verbs://HOST or [ip:SRC@]ip:DST");
  }
  Uri uri = Uri::parse(text);
  if (uri.is_nbd()) {
    throw Error(EPROTONOSUPPORT, fmt::format("bad path '{}'", printable(text)),
                "that is an NBD address",
                "use the server's tcp://, rdma://, tls:// or verbs:// one");
  }
  if (is_uri || uri.port == port) return std::string(text);
  uri.port = port;
  return uri.to_string();
}

MappingOptions parse_map_device(std::string_view line, const ClientOptions& defaults) {
  MappingOptions options{.session = defaults};
  options.session.paths.clear();
  options.session.session_name.clear();
  for (const std::string_view word : split(line, ' ')) {
    if (word.empty()) continue;
    const std::size_t equals = word.find('=');
    if (equals == std::string_view::npos || equals + 1 == word.size()) {
      reject_map_line(EINVAL, fmt::format("'{}' is not KEY=VALUE", printable(word)));
    }
    apply_map_word(word.substr(0, equals), std::string(word.substr(equals + 1)), options);
  }
  if (options.session.session_name.empty()) reject_map_line(EINVAL, "sessname= is missing");
  if (options.export_name.empty()) reject_map_line(EINVAL, "device_path= is missing");
  if (options.export_name.size() > kMaxNameSize)
    reject_map_line(EINVAL, "device_path= is too long");
  if (count_frontends(options) > 1)
    reject_map_line(EINVAL, "nbd=, vhost= and device= exclude each other");
  if (count_frontends(options) == 0) options.device = "auto";
  if (const auto why = frontend_misfit(options); !why.empty()) reject_map_line(EINVAL, why);
  return options;
}

}  // namespace farblk
