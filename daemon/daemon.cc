#include "daemon/daemon.h"

#include <sched.h>

#include <algorithm>

#include "core/log.h"
#include "core/loop/join.h"
#include "core/net/tls_credentials.h"
#include "daemon/daemon_tree.h"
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

// All that a reload needs and the loop must not wait for, but for the disks.
struct FreshSettings {
  Settings settings;
  ListenerPlan listeners;
};

FreshSettings read_settings(const std::vector<std::string>& arguments, bool uses_tls,
                            const SocketStock& sockets) {
  Settings fresh = Settings::load(arguments);
  if (uses_tls && !has_tls_files(fresh.tls)) {
    throw Error(EINVAL, "cannot do without keys", "clients may still be connected with them",
                "keep psk-file or tls-certificates, or restart the daemon");
  }
  if (has_tls_files(fresh.tls)) fresh.tls.loaded = load_server_credentials(fresh.tls);
  ListenerPlan listeners = plan_listeners(fresh.listen, sockets);
  return {std::move(fresh), std::move(listeners)};
}

}  // namespace

Daemon::Daemon(SystemLoop& control, Settings settings, systemd::FdStore& store)
    : control_(control),
      settings_(std::move(settings)),
      control_server_(control, settings_.control_socket_or_default(),
                      [this](tree::Directory& root) { list_daemon(root, *this); }),
      workers_(start_workers(settings_.threads, settings_.poll_limit)),
      state_folder_(settings_.state_folder_or_default()),
      exports_(control, real_storages(), state_folder_.volume_files(), state_folder_.export_store(),
               {.volumes = {.claim_grace = settings_.claim_grace,
                            .upstream_outage_limit = settings_.upstream_outage_limit,
                            .workers = worker_loops()},
                .slow_request = settings_.slow_request,
                .outage_limit = settings_.targets.outage_limit,
                .changed = [this] { advice_.log_news(exports_.table()); }}),
      targets_({control, worker_loops(), exports_.attachments(), settings_.targets}),
      listeners_(control, targets_),
      settings_reader_(control, kMostSettingsReaders),
      chores_(control, [this] { do_chores(); }),
      watchdog_(control, [this] { return workers_respond(); }) {
  try {
    Helpers::keep_spare_thread();
    exports_.open(settings_.export_definitions(), settings_.search_path,
                  std::bind_front(&SystemLoop::run_until, &control));
    listeners_.start(settings_.listen, store);
    advice_ = AccessAdvice(listener_uris());
    control_server_.read_in_slices();
    control_server_.start();
  } catch (...) {
    for (const auto& worker : workers_) worker->stop();
    throw;
  }
  if (exports_.table().size() == 0 && !settings_.search_path)
    log::info("nothing is exported yet; see 'farblk export --help' and farblkd.conf(5)");
  exports_.start();
  do_chores();
}

Daemon::~Daemon() {
  for (const auto& worker : workers_) worker->stop();
  control_server_.drop_callers();
}

void Daemon::take_up(systemd::FdStore& store) {
  for (const auto& target : targets_) target->take_up(store);
  store.discard_all_but({});
}

std::vector<EventLoop*> Daemon::worker_loops() const {
  std::vector<EventLoop*> loops;
  loops.reserve(workers_.size());
  for (const auto& worker : workers_) loops.push_back(&worker->loop());
  return loops;
}

std::vector<std::string> Daemon::listener_uris() const {
  std::vector<std::string> uris;
  for (const Uri& listener : listeners_.uris()) uris.push_back(listener.to_string());
  return uris;
}

std::vector<std::string> Daemon::uris_to_use() const {
  std::vector<std::string> names;
  names.reserve(exports_.table().size());
  for (const ExportSpec& spec : settings_.exports) names.push_back(spec.name);
  for (const auto& [name, entry] : exports_.table().named()) {
    if (entry.origin == ExportOrigin::store && !entry.snapshot) names.push_back(name);
  }
  std::vector<std::string> uris;
  for (const Uri& listener : listeners_.uris()) {
    for (const Uri& uri : targets_.of(listener).uris_to_use(listener, names))
      uris.push_back(uri.to_string());
  }
  return uris;
}

void Daemon::reload(Done done) {
  if (is_stopping_) throw Error(ESHUTDOWN, "cannot change the exports", "the daemon is stopping");
  awaiting_reload_.push_back(std::move(done));
  settings_reader_.cancel();
  exports_.cancel_preparing();
  settings_reader_.fetch(
      std::bind_front(read_settings, settings_.arguments, has_tls_files(settings_.tls),
                      listeners_.stock()),
      [this](const FreshSettings& fresh, const Error* unreadable) {
        if (unreadable != nullptr) return refuse_reload(*unreadable);
        exports_.prepare(
            fresh.settings.export_definitions(), fresh.settings.search_path, kLivePatience,
            [this, fresh](ExportTable::Contents contents, const Error* error) {
              error != nullptr ? refuse_reload(*error)
                               : apply(fresh.settings, fresh.listeners, std::move(contents));
            });
      });
}

void Daemon::apply(Settings wanted, ListenerPlan listeners, ExportTable::Contents contents) {
  const auto reload_tls = [&] {
    for (const auto& target : targets_) target->reload_tls(wanted.tls);
  };
  const std::vector<std::string> listeners_before = listener_uris();
  try {
    // A new listener may need the first keys. Later ones drop clients, which cannot be undone.
    if (!has_tls_files(settings_.tls)) reload_tls();
    listeners_.change(std::move(listeners));
  } catch (const Error& error) {
    return refuse_reload(error);
  }
  reload_tls();
  if (listener_uris() != listeners_before) advice_ = AccessAdvice(listener_uris());
  set_log_level(wanted.log_level);
  for (const std::string& key : wanted.needing_restart(settings_))
    log::warning("the change to '{}' takes effect at the next start", key);
  last_reload_ = "done: " + wanted.describe_changes(settings_);
  settings_.listen = std::move(wanted.listen);
  settings_.tls = std::move(wanted.tls);
  settings_.exports = std::move(wanted.exports);
  settings_.export_places = std::move(wanted.export_places);
  settings_.search_path = std::move(wanted.search_path);
  exports_.install(std::move(contents), [callers = std::exchange(awaiting_reload_, {})] {
    for (const Done& done : callers) done(nullptr);
  });
  do_chores();
  log::info("reloaded the settings; {}", last_reload_);
}

void Daemon::refuse_reload(const Error& error) {
  last_reload_ = fmt::format("refused: {}", error.what());
  log::error("cannot reload, so nothing has changed: {}", error.what());
  for (const Done& done : std::exchange(awaiting_reload_, {})) done(&error);
}

void Daemon::do_chores() {
  log::report_repeats();
  exports_.volumes().report_new_problems();
  std::string line = fmt::format("exports: {}", exports_.table().size());
  for (const auto& target : targets_) {
    if (const std::string status = target->status(); !status.empty()) line += ", " + status;
  }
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

void Daemon::make_way_for_successor() {
  control_server_.close();
  state_folder_.unlock();
}

void Daemon::stop(bool hands_over, const std::function<void(bool)>& done) {
  is_stopping_ = true;
  hands_over ? listeners_.hand_over() : listeners_.stop();
  for (const auto& target : targets_) {
    if (hands_over) target->hand_over();
  }
  chores_.cancel();
  settings_reader_.cancel();
  exports_.volumes().report_new_problems();
  const auto is_all_safe = std::make_shared<bool>();
  Join all_stopped([is_all_safe, done] { done(*is_all_safe); });
  exports_.stop([is_all_safe, finish = all_stopped.add_part()](bool is_safe) {
    *is_all_safe = is_safe;
    finish();
  });
  for (const auto& target : targets_) target->stop(all_stopped.add_part());
}

}  // namespace farblk
