#include "daemon/rehearsal.h"

#include <algorithm>
#include <set>

#include "core/net/socket.h"
#include "core/process/locations.h"
#include "core/text.h"
#include "daemon/export_table.h"
#include "daemon/fleet/export_store.h"
#include "daemon/listeners.h"
#include "daemon/nbd_catalog.h"
#include "metrics/server.h"
#include "storage/choice.h"
#include "sysfs-like-config/control_client.h"

namespace farblk {
namespace {

// Reads the state files, if there are any, and writes none.
class UntouchedState final : public StateStore {
 public:
  explicit UntouchedState(const std::string& folder) {
    if (access(folder.c_str(), F_OK) == 0) files_.emplace(folder);
  }
  std::optional<StateRecord> load(const std::string& name) override {
    return files_ ? files_->load(name) : std::nullopt;
  }
  void save(const std::string& /*name*/, const StateRecord& /*record*/) override {}
  void remove(const std::string& /*name*/) override {}

 private:
  std::optional<StateDirectory> files_;
};

void check_can_write_in(const std::string& folder, const std::string& action) {
  if (access((folder + "/").c_str(), W_OK | X_OK) != 0) throw Error(errno, action);
}

// For a folder that a start would make if it is missing.
void check_can_make(std::string folder) {
  const std::string action = "cannot use the folder " + printable(folder);
  while (access(folder.c_str(), F_OK) != 0 && errno == ENOENT) folder = folder_of(folder);
  check_can_write_in(folder, action);
}

std::set<std::string> targets_of_running_daemon(const std::string& control_socket) {
  std::set<std::string> targets;
  if (access(control_socket.c_str(), F_OK) != 0) return targets;
  try {
    std::string path;  // It comes before the status.
    for (const tree::Entry& entry : read_tree(control_socket, "exports", 2)) {
      const std::string name = file_name_of(entry.path);
      if (entry.kind == tree::Kind::directory) continue;
      if (name == "path") targets.insert(path = entry.text);
      if (name == "status" && entry.text == "unavailable") targets.erase(path);
    }
  } catch (const Error& error) {
    if (error.code() != ECONNREFUSED) throw;
  }
  return targets;
}

// One that the daemon has open may have no room for a second client.
void check_upstreams(const std::vector<ExportDefinition>& exports,
                     const std::string& control_socket) {
  if (std::ranges::none_of(exports, [](auto& one) { return is_address(one.spec.target); })) return;
  const std::set<std::string> in_use = targets_of_running_daemon(control_socket);
  for (const ExportDefinition& definition : exports) {
    const ExportSpec& spec = definition.spec;
    if (!is_address(spec.target) || in_use.contains(printable(spec.target))) continue;
    try {
      find_source(spec.target)->probe();
    } catch (const Error& error) {
      throw of_export(spec.name, error);
    }
  }
}

std::vector<ExportDefinition> all_exports(const Settings& settings) {
  const std::vector<ExportEntry> stored = ExportStore(settings.state_folder_or_default()).read();
  for (const ExportEntry& entry : stored) {
    if (entry.spec.target.empty())
      throw Error(EBADMSG, "export " + printable(entry.spec.name), entry.obstacle);
  }
  return join_definitions(settings.export_definitions(), stored);
}

void open_all(UringLoop& loop, ExportTable& table, const std::vector<ExportDefinition>& exports,
              const std::optional<ExportSpec>& search_path) {
  bool is_done = false;
  std::optional<Error> failure;
  table.prepare(exports, search_path, Duration::zero(),
                [&](const ExportTable::Contents&, const Error* error) {
                  is_done = true;
                  if (error != nullptr) failure = *error;
                });
  loop.run_until([&] { return is_done; }, std::chrono::years(100));
  if (failure) throw Error(*failure);
}

// The same listeners on ports that are free. Those on Unix sockets are checked here, and replaced.
std::vector<Uri> stand_ins_for(const std::vector<Uri>& listeners) {
  std::set<std::tuple<bool, std::string, std::uint16_t>> places;
  std::vector<Uri> stand_ins;
  for (Uri uri : listeners) {
    const std::string action = "cannot listen on " + uri.to_string();
    const bool is_fixed = uri.is_unix() || uri.port != 0;
    if (is_fixed &&
        !places.emplace(uri.scheme == "rdma", uri.host + uri.value("socket"), uri.port).second) {
      throw Error(EADDRINUSE, action, "another listener has that address");
    }
    if (uri.is_unix()) {
      uri.allow_only({"socket"});
      SocketAddress::of_unix_path(uri.value("socket"));
      check_can_write_in(folder_of(uri.value("socket")), action);
      uri = {.scheme = needs_tls(uri) ? "nbds" : "nbd", .host = "127.0.0.1"};
    }
    uri.port = 0;
    stand_ins.push_back(uri);
  }
  if (stand_ins.empty()) stand_ins.push_back({.scheme = "tcp", .host = "127.0.0.1"});
  return stand_ins;
}

}  // namespace

void rehearse_start(const Settings& settings) {
  const std::string control_socket = settings.control_socket_or_default();
  SocketAddress::of_unix_path(control_socket);
  check_can_make(folder_of(control_socket));
  check_can_make(settings.state_folder_or_default());

  UringLoop loop;  // It stops running before anything listens, so no client gets in.
  VolumeSet volumes(loop, std::make_shared<UntouchedState>(settings.state_folder_or_default()),
                    {.workers = {&loop}, .is_rehearsal = true});
  ExportTable exports(loop, volumes);
  const std::vector<ExportDefinition> definitions = all_exports(settings);
  open_all(loop, exports, definitions, settings.search_path);
  check_upstreams(definitions, control_socket);

  NbdCatalog catalog(exports);
  Server sessions(loop, settings.sessions);
  nbd::Server nbd(loop, catalog, settings.nbd);
  const Listeners listeners(sessions, nbd, stand_ins_for(settings.listen));
  if (settings.metrics)
    MetricsServer::try_to_listen({.scheme = "tcp", .host = settings.metrics->host});
}

}  // namespace farblk
