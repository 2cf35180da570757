#include "client/remote/errands.h"

#include "core/text.h"

namespace farblk {

std::vector<ExportListing> fetch_exports(SystemLoop& loop, const ClientOptions& options) {
  constexpr std::string_view kAction = "cannot list the exports";
  constexpr std::chrono::seconds kPatience{30};
  std::optional<int> result;
  std::vector<ExportListing> exports;
  Uplink uplink(loop, options, kPageSize);
  BlockClient& client = uplink.block_client();
  loop.run_until([&] { return client.has_session() || uplink.unreachable(kAction); }, kPatience);
  if (const auto failure = uplink.unreachable(kAction)) throw Error(*failure);
  if (client.has_session()) {
    client.list([&](int error, std::vector<ExportListing> found) {
      result = error;
      exports = std::move(found);
    });
    loop.run_until([&] { return result.has_value(); }, kPatience);
  }
  if (!result) throw Error(ETIMEDOUT, kAction, "the server does not answer");
  if (*result == EOPNOTSUPP) {
    throw Error(EOPNOTSUPP, kAction, "the server is a Linux kernel, which has no list",
                "map a device by its path on the server");
  }
  if (*result != 0) throw Error(*result, kAction);
  return exports;
}

void await_first_open(SystemLoop& loop, RemoteVolume& volume, const std::string& export_name,
                      const bool& interrupted) {
  const std::string action = "cannot open " + printable(export_name);
  const FirstQueue& disk = volume.first_queue();
  const auto is_settled = [&] {
    return interrupted || !disk.is_waiting() || volume.uplink()->unreachable(action);
  };
  loop.run_until(is_settled, std::chrono::seconds(30));
  if (disk.state() == RemoteState::open) return;
  if (disk.problem()) throw Error(*disk.problem());
  if (const auto failure = volume.uplink()->unreachable(action)) throw Error(*failure);
  throw Error(ETIMEDOUT, action, interrupted ? "interrupted" : "the server does not answer");
}

}  // namespace farblk
