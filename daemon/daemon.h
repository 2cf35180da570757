// farblkd as one object: the control loop, the workers, and all that lives on them.
#pragma once

#include <atomic>
#include <optional>

#include "core/loop/system_loop.h"
#include "core/loop/worker.h"
#include "core/process/systemd.h"
#include "daemon/access_advice.h"
#include "daemon/exports/export_commands.h"
#include "daemon/exports/export_retries.h"
#include "daemon/exports/freezes.h"
#include "daemon/listeners.h"
#include "daemon/settings.h"
#include "daemon/targets/nbd/nbd_catalog.h"
#include "daemon/targets/rnbd/block_service.h"
#include "sysfs-like-config/control_server.h"

namespace farblk {

// A snapshot, taken on the session's loop.
struct SessionReport {
  Session session;
  std::string name;
  Peer peer;
  Limits limits;
  std::vector<PathInfo> paths;
  std::vector<OpenedExport> opened;
};

// All calls belong on `control`.
class Daemon {
 public:
  // Opens the exports and listens, or throws.
  Daemon(SystemLoop& control, Settings settings);
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  std::vector<std::string> listener_uris() const;
  // The same, but an NBD listener once for each export if none of them is the default.
  std::vector<std::string> uris_to_use() const;
  const Settings& settings() const { return settings_; }
  std::size_t thread_count() const { return workers_.size(); }
  const ExportTable& exports() const { return exports_; }
  const AccessAdvice& advice() const { return advice_; }
  const ExportStore& store() const { return *store_; }
  ExportCommands& commands() { return commands_; }
  Freezes& freezes() { return freezes_; }
  const Freezes& freezes() const { return freezes_; }
  std::vector<SessionReport> sessions() const;
  std::vector<nbd::ClientInfo> nbd_clients() const { return nbd_.clients(); }

  // "done: " and what has changed, or "refused: " and why. Empty before the first.
  const std::string& last_reload() const { return last_reload_; }

  // Each of these may throw or fail through `done`, and then has changed nothing that a client can
  // see. A reload takes the place of an unfinished one, whose caller gets the same answer.
  void reload(Done done);
  // To `size`, or to what the disk has if there is none.
  void resize(const std::shared_ptr<Volume>& volume, std::optional<std::uint64_t> size,
              const Done& done);

  // Finishes what is in flight and flushes. `done` learns whether all data is safe.
  void stop(std::function<void(bool)> done);

 private:
  std::vector<EventLoop*> worker_loops() const;
  ServerOptions session_options() const;
  nbd::ServerOptions nbd_options() const;
  void open_exports();
  void require_running() const;
  struct FreshSettings;
  void apply(FreshSettings& fresh, ExportTable::Contents contents);
  void finish_reload(const Error* error);
  void exports_changed();
  void for_each_session(void (*act)(const Session&));
  void do_chores();
  bool workers_respond();

  SystemLoop& control_;
  Settings settings_;
  ControlServer control_server_;  // First, because it keeps a second copy out.
  std::atomic<std::size_t> unanswered_pings_ = 0;
  std::vector<std::unique_ptr<Worker>> workers_;
  VolumeSet volumes_;
  ExportTable exports_;
  ExportRetries retries_;
  Standstills standstills_;
  std::shared_ptr<ExportStore> store_;
  ExportCommands commands_;
  Freezes freezes_;
  BlockService block_service_;
  NbdCatalog nbd_catalog_;
  Server sessions_;
  nbd::Server nbd_;
  std::optional<Listeners> listeners_;  // Empty once it is stopping.
  std::string status_line_, last_reload_;
  AccessAdvice advice_;
  std::vector<Done> awaiting_reload_;
  Offloader settings_reader_;
  Timer chores_;
  systemd::Watchdog watchdog_;
};

}  // namespace farblk
