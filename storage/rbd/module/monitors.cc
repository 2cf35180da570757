#include "storage/rbd/module/monitors.h"

#include <nlohmann/json.hpp>
#include <sstream>

#include "storage/rbd/module/ceph_image.h"

namespace farblk::rbd {
namespace {

using nlohmann::json;

std::string run_command(rados_t cluster, const json& command) {
  const std::string text = command.dump(-1, ' ', false, json::error_handler_t::replace);
  const char* words = text.c_str();
  char* output = nullptr;
  std::size_t size = 0;
  const int result =
      rados_mon_command(cluster, &words, 1, nullptr, 0, &output, &size, nullptr, nullptr);
  const std::unique_ptr<char, decltype(&rados_buffer_free)> owned(output, rados_buffer_free);
  checked(result);
  return size == 0 ? "" : std::string(output, size);
}

// Only the first document of the answer counts: some releases follow a list with a second one.
template <class Read>
auto query(rados_t cluster, json command, const Read& read) {
  command["format"] = "json";
  std::istringstream text(run_command(cluster, command));
  try {
    json answer;
    text >> answer;
    return read(answer);
  } catch (const json::exception&) {
    throw std::system_error(EBADMSG, std::generic_category());
  }
}

std::time_t parse_time(const std::string& text) {
  std::tm parts{};
  if (strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts) == nullptr)
    throw std::system_error(EBADMSG, std::generic_category());
  return timegm(&parts);
}

}  // namespace

std::string plain_address(std::string address) {
  if (address.starts_with("[v")) {
    const std::size_t end = address.find_first_of(",]", address.find('/'));
    address = address.substr(0, end).substr(1);
  }
  for (const std::string_view protocol : {"v1:", "v2:", "any:"}) {
    if (address.starts_with(protocol)) address.erase(0, protocol.size());
  }
  return address;
}

std::map<std::string, std::time_t> ask_for_blocklist(rados_t cluster) {
  return query(cluster, {{"prefix", "osd blocklist ls"}}, [](const json& answer) {
    std::map<std::string, std::time_t> entries;
    for (const json& entry : answer)
      entries[plain_address(entry.at("addr"))] = parse_time(entry.at("until"));
    return entries;
  });
}

void ask_to_unblock(rados_t cluster, const std::string& address) {
  run_command(cluster, {{"prefix", "osd blocklist"}, {"blocklistop", "rm"}, {"addr", address}});
}

std::optional<PoolSpace> ask_for_space(rados_t cluster, std::int64_t pool) {
  const json command{{"prefix", "df"}, {"detail", "detail"}};
  return query(cluster, command, [pool](const json& answer) -> std::optional<PoolSpace> {
    if (answer.at("stats").at("total_bytes") == 0) return std::nullopt;
    for (const json& entry : answer.at("pools")) {
      if (entry.at("id") != pool) continue;
      const json& stats = entry.at("stats");
      return PoolSpace{.stored = stats.at("stored"),
                       .available = stats.at("max_avail"),
                       .quota = stats.at("quota_bytes")};
    }
    return std::nullopt;
  });
}

}  // namespace farblk::rbd
