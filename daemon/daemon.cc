#include "daemon/daemon.h"

#include <sched.h>

#include <algorithm>

#include "core/log.h"
#include "core/net/tls_credentials.h"
#include "daemon/daemon_tree.h"
#include "daemon/exports/search_path.h"
#include "storage/local/disk_ring.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kChoreInterval{1};
constexpr std::size_t kMostSettingsReaders = 8;  // Earlier ones may hang.
constexpr int kMostDefaultThreads = 8;

unsigned default_thread_count() {
  cpu_set_t usable;
  if (sched_getaffinity(0, sizeof usable, &usable) != 0) return kMostDefaultThreads;
  return std::clamp(CPU_COUNT(&usable), 1, kMostDefaultThreads);
}

std::vector<std::unique_ptr<Worker>> start_workers(unsigned count, Duration poll_limit) {
  std::vector<std::unique_ptr<Worker>> workers(count != 0 ? count : default_thread_count());
  for (std::size_t i = 0; i < workers.size(); ++i) {
    // Its ring is made now, so that a worker takes no descriptors under load.
    workers[i] = std::make_unique<Worker>(fmt::format("farblkd-{}", i), DiskRing::of_this_thread);
    SystemLoop& loop = SystemLoop::of(workers[i]->loop());
    loop.post([&loop, poll_limit] { loop.set_poll_limit(poll_limit); });
  }
  return workers;
}

std::shared_ptr<StateFiles> open_state_folder(const std::string& path) {
  // Syncs that overlap share the filesystem's commits, which is what makes a stop quick.
  constexpr std::size_t kMostStateThreads = 64;
  make_private_folder(path);
  return std::make_shared<StateDirectory>(path, kMostStateThreads);
}

}  // namespace

struct Daemon::FreshSettings {
  Settings settings;
  std::shared_ptr<const TlsCredentials> credentials;  // Null if the daemon has no use for any.
};

Daemon::Daemon(SystemLoop& control, Settings settings)
    : control_(control),
      settings_(std::move(settings)),
      control_server_(control, settings_.control_socket_or_default(),
                      [this](tree::Directory& root) { list_daemon(root, *this); }),
      workers_(start_workers(settings_.threads, settings_.poll_limit)),
      volumes_(control, open_state_folder(settings_.state_folder_or_default()),
               {.claim_grace = settings_.claim_grace,
                .upstream_outage_limit = settings_.upstream_outage_limit,
                .workers = worker_loops(),
                .on_cut_off = [this] { for_each_session(BlockService::end_if_cut_off); },
                .on_growth = [this] { do_chores(); }}),
      exports_(control, volumes_, settings_.slow_request, settings_.outage_limit),
      retries_(control, exports_),
      standstills_(control),
      store_(std::make_shared<ExportStore>(settings_.state_folder_or_default())),
      commands_(control, exports_, volumes_, standstills_, store_, [this] { exports_changed(); }),
      freezes_(control, exports_, standstills_),
      block_service_(control, exports_),
      nbd_catalog_(exports_),
      sessions_(control, session_options()),
      nbd_(control, nbd_catalog_, nbd_options()),
      settings_reader_(control, kMostSettingsReaders),
      chores_(control, [this] { do_chores(); }),
      watchdog_(control, [this] { return workers_respond(); }) {
  try {
    open_exports();
    sessions_.register_service(std::string(kBlockService), block_service_);
    listeners_.emplace(sessions_, nbd_, settings_.listen);
    advice_ = AccessAdvice(listeners_->uris());
    control_server_.read_in_slices();
    control_server_.start();
  } catch (...) {
    for (const auto& worker : workers_) worker->stop();
    throw;
  }
  // The start may have waited long for a lock, and nobody could reach us during that time.
  control_.post([this] {
    for (const auto& entry : exports_.entries()) {
      if (entry.offer) entry.offer->volume->claims().renew_grace();
    }
  });
  if (exports_.size() == 0 && !settings_.search_path) {
    log::info("nothing is exported yet; see 'farblk export --help' and farblkd.conf(5)");
  }
  exports_changed();
  do_chores();
}

Daemon::~Daemon() {
  for (const auto& worker : workers_) worker->stop();
  control_server_.drop_callers();
}

void Daemon::open_exports() {
  if (settings_.search_path) check_search_path(*settings_.search_path);
  const std::vector<ExportEntry> stored = store_->take();
  const auto definitions = join_definitions(settings_.export_definitions(), stored);
  exports_.install({.search_path = settings_.search_path});
  for (const ExportEntry& entry : stored) exports_.put(entry);  // Those with damaged records too.
  retries_.open_at_start(definitions, settings_.search_path.has_value());
}

std::vector<EventLoop*> Daemon::worker_loops() const {
  std::vector<EventLoop*> loops;
  loops.reserve(workers_.size());
  for (const auto& worker : workers_) loops.push_back(&worker->loop());
  return loops;
}

ServerOptions Daemon::session_options() const {
  ServerOptions options = settings_.sessions;
  for (EventLoop* loop : worker_loops()) options.workers.push_back(loop);
  return options;
}

nbd::ServerOptions Daemon::nbd_options() const {
  nbd::ServerOptions options = settings_.nbd;
  options.workers = worker_loops();
  return options;
}

std::vector<std::string> Daemon::listener_uris() const {
  return listeners_ ? listeners_->uris() : std::vector<std::string>();
}

std::vector<std::string> Daemon::uris_to_use() const {
  std::vector<std::string> names;
  names.reserve(exports_.size());
  for (const ExportSpec& spec : settings_.exports) names.push_back(spec.name);
  for (const auto& [name, entry] : exports_.named()) {
    if (entry.origin == ExportOrigin::store && !entry.snapshot) names.push_back(name);
  }
  std::vector<std::string> uris;
  for (const std::string& listener : listener_uris()) {
    Uri uri = Uri::parse(listener);
    if (!uri.is_nbd() || names.size() < 2) {
      uris.push_back(listener);
      continue;
    }
    for (const std::string& name : names) {
      uri.path = name;
      uris.push_back(uri.to_string());
    }
  }
  return uris;
}

std::vector<SessionReport> Daemon::sessions() const {
  const std::vector<Session> all = block_service_.sessions();
  std::vector<SessionReport> reports;
  for (EventLoop* loop : worker_loops()) {
    run_on(*loop, [&] {
      for (const Session& session : all) {
        if (&session.loop() != loop || !session.is_open()) continue;
        reports.push_back({session, session.name(), session.peer(), session.limits(),
                           session.paths(), BlockService::opened_by(session)});
      }
    });
  }
  return reports;
}

void Daemon::for_each_session(void (*act)(const Session&)) {
  const std::vector<Session> all = block_service_.sessions();
  for (EventLoop* loop : worker_loops()) {
    run_on(*loop, [&] {
      for (const Session& session : all) {
        if (&session.loop() == loop && session.is_open()) act(session);
      }
    });
  }
}

void Daemon::require_running() const {
  if (!listeners_) throw Error(ESHUTDOWN, "cannot change the exports", "the daemon is stopping");
}

void Daemon::reload(Done done) {
  require_running();
  awaiting_reload_.push_back(std::move(done));
  settings_reader_.cancel();
  exports_.cancel_preparing();
  settings_reader_.fetch(
      [arguments = settings_.arguments, uses_tls = has_tls_files(settings_.tls)] {
        auto fresh = std::make_shared<FreshSettings>();
        fresh->settings = Settings::load(arguments);
        if (uses_tls) fresh->credentials = load_server_credentials(fresh->settings.tls);
        return fresh;
      },
      [this](const std::shared_ptr<FreshSettings>& fresh, const Error* unreadable) {
        if (unreadable != nullptr) return finish_reload(unreadable);
        exports_.prepare(fresh->settings.export_definitions(), fresh->settings.search_path,
                         kLivePatience,
                         [this, fresh](ExportTable::Contents contents, const Error* error) {
                           if (error == nullptr) apply(*fresh, std::move(contents));
                           finish_reload(error);
                         });
      });
}

void Daemon::apply(FreshSettings& fresh, ExportTable::Contents contents) {
  Settings& wanted = fresh.settings;
  const PreloadedCredentials preloaded(fresh.credentials);
  nbd_.reload_tls(wanted.tls);
  sessions_.reload_tls(wanted.tls);
  exports_.install(std::move(contents));
  set_log_level(wanted.log_level);
  for (const std::string& key : wanted.needing_restart(settings_)) {
    log::warning("the change to '{}' takes effect at the next start", key);
  }
  last_reload_ = "done: " + wanted.describe_changes(settings_);
  settings_.exports = std::move(wanted.exports);
  settings_.export_places = std::move(wanted.export_places);
  settings_.search_path = std::move(wanted.search_path);
  retries_.end_pauses();
  exports_changed();
  do_chores();
}

void Daemon::finish_reload(const Error* error) {
  if (error == nullptr) {
    log::info("reloaded the settings; {}", last_reload_);
  } else {
    last_reload_ = fmt::format("refused: {}", error->what());
    log::error("cannot reload, so nothing has changed: {}", error->what());
  }
  for (const Done& done : std::exchange(awaiting_reload_, {})) done(error);
}

void Daemon::exports_changed() {
  for_each_session(BlockService::recheck_access);
  nbd_.recheck();
  exports_.warn_of_mixed_sharing();
  volumes_.close_unused();
  advice_.log_news(exports_);
  commands_.note_disks();
}

void Daemon::resize(const std::shared_ptr<Volume>& volume, std::optional<std::uint64_t> size,
                    const Done& done) {
  require_running();
  const auto follow_disk = [this, volume, done](const Error* error) {
    if (error != nullptr) return done(error);
    try {
      VolumeSet::storage_of(*volume).refresh_size();
    } catch (const Error& unusable) {
      return done(&unusable);
    }
    VolumeSet::storage_of(*volume).accept_size();
    do_chores();
    done(nullptr);
  };
  volumes_.grow(volume, size, follow_disk);
}

void Daemon::do_chores() {
  log::report_repeats();
  if (volumes_.refresh_sizes()) for_each_session(BlockService::announce_resize);
  volumes_.report_new_problems();
  retries_.try_again([this] { exports_changed(); });
  exports_.forget_unused();
  volumes_.close_unused();
  std::string line = fmt::format("exports: {}, sessions: {}, NBD clients: {}", exports_.size(),
                                 block_service_.sessions().size(), nbd_.client_count());
  if (line != status_line_) systemd::notify_status(line);
  status_line_ = std::move(line);
  chores_.start(kChoreInterval);
}

bool Daemon::workers_respond() {
  if (unanswered_pings_ != 0) return false;
  unanswered_pings_ = workers_.size();
  for (EventLoop* loop : worker_loops()) loop->post([this] { --unanswered_pings_; });
  return true;
}

// Each volume is flushed as soon as its own users have gone, so that one whose requests hang does
// not keep the data of the others in the cache.
void Daemon::stop(std::function<void(bool)> done) {
  listeners_.reset();
  chores_.cancel();
  settings_reader_.cancel();
  volumes_.report_new_problems();
  commands_.stop();
  freezes_.thaw_all("the daemon is stopping");
  for (const ExportEntry& entry : exports_.entries()) {
    if (entry.offer) entry.offer->throttle->set({});  // What is in flight has only seconds left.
  }
  struct Progress {
    int parts_left = 3;
    bool all_safe = false;
  };
  const auto progress = std::make_shared<Progress>();
  const auto on_part_stopped = [progress, done = std::move(done)] {
    if (--progress->parts_left == 0) done(progress->all_safe);
  };
  nbd_.shutdown(on_part_stopped);
  sessions_.unregister_service(std::string(kBlockService), on_part_stopped);
  exports_.withdraw_all();
  volumes_.close_all([progress, on_part_stopped](bool all_safe) {
    progress->all_safe = all_safe;
    on_part_stopped();
  });
}

}  // namespace farblk
