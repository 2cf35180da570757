#include "daemon/exports/exports.h"

#include "core/log.h"
#include "core/loop/join.h"
#include "daemon/exports/search_path.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kUpkeepInterval{1};

}  // namespace

Exports::Exports(EventLoop& control, Storages& storages, std::shared_ptr<StateFiles> volume_files,
                 std::shared_ptr<ExportStore> store, ExportsOptions options)
    : changed_(std::move(options.changed)),
      volumes_(control, std::move(volume_files), with_callbacks(std::move(options.volumes))),
      standstills_(control),
      locks_([this] { attachments_.serve_waiters_soon(); }),
      opener_(control, storages, volumes_, table_, options.slow_request, options.outage_limit),
      search_(control, storages, volumes_, opener_, table_, locks_),
      attachments_(control, table_, locks_, search_, standstills_),
      parts_{control,          storages,
             volumes_,         standstills_,
             table_,           locks_,
             opener_,          attachments_,
             std::move(store), std::bind_front(&Exports::on_changed, this)},
      retries_(control, opener_, table_, [this] { on_changed([] {}); }),
      runner_(parts_),
      commands_(parts_, runner_),
      snapshots_(parts_, runner_),
      moves_(parts_, runner_),
      upkeep_(parts_, commands_),
      freezes_(control, table_, standstills_),
      chores_(control, [this] { do_chores(); }) {}

VolumeOptions Exports::with_callbacks(VolumeOptions options) {
  options.on_out_of_reach = [this] { attachments_.report_disks_out_of_reach(); };
  options.on_growth = [this] { do_chores(); };
  return options;
}

void Exports::open(const std::vector<ExportDefinition>& of_settings,
                   const std::optional<ExportSpec>& search_path, const RunUntil& run_until) {
  if (search_path) check_search_path(*search_path);
  const std::vector<ExportEntry> stored = parts_.store->load();
  const auto definitions = join_definitions(of_settings, stored);
  table_.install({.search_path = search_path});
  for (const ExportEntry& entry : stored) table_.put(entry);  // Those with damaged records too.
  retries_.open_at_start(definitions, search_path.has_value(), run_until);
}

void Exports::start() {
  // The start may have waited long for a lock, and nobody could reach us during that time.
  parts_.control.post([this] {
    for (const auto& [name, entry] : table_.named()) {
      if (entry.exported) entry.exported->volume->claims().renew_grace();
    }
  });
  on_changed([] {});
  do_chores();
}

void Exports::prepare(const std::vector<ExportDefinition>& wanted,
                      const std::optional<ExportSpec>& search_path, Duration patience,
                      Preparation::Prepared done) {
  preparation_.emplace(parts_.control, opener_, table_, locks_, wanted, search_path, patience,
                       std::move(done));
}

void Exports::install(ExportTable::Contents contents, const std::function<void()>& done) {
  table_.install(std::move(contents));
  retries_.end_pauses();
  on_changed(done);
  do_chores();
}

void Exports::add(const AddRequest& request, const Done& done) {
  const std::string name = request.spec.name;
  commands_.add(request, [this, name, done](const Error* error) {
    error != nullptr ? done(error) : upkeep_.survey_now(name, [done] { done(nullptr); });
  });
}

void Exports::resize(const ExportEntry& entry, Growth growth, const Done& done) {
  const std::string action = "cannot resize " + printable(entry.spec.name);
  if (has_stopped_) throw Error(ESHUTDOWN, action, "the daemon is stopping");
  const std::shared_ptr<Volume> volume = entry.exported->volume;
  refuse_if_moving(entry, action);
  if (!volume->claims().rolling_back_to().empty()) throw Error(EBUSY, action, kAwaitsRollback);
  if (growth.size && entry.exported->read_only) throw Error(EROFS, action, "it is read-only");
  // Not beside a rollback or a deletion.
  const auto lock = locks_.lock({.name = "the size of " + entry.spec.name, .volume = volume.get()});
  auto size = growth.size;
  if (size && growth.is_relative) *size += volume->storage()->geometry().size;
  if (size > std::uint64_t{INT64_MAX}) throw Error(EFBIG, action, "no disk is that large");
  volumes_.grow(*volume, size, entry.spec.no_trim, [this, volume, lock, done](const Error* error) {
    if (error != nullptr) return done(error);
    try {
      volume->storage()->refresh_size();
    } catch (const Error& unusable) {
      return done(&unusable);
    }
    volume->storage()->accept_size();
    do_chores();
    done(nullptr);
  });
}

void Exports::on_changed(const std::function<void()>& done) {
  attachments_.review(done);
  moves_.review();
  warn_of_mixed_sharing();
  volumes_.close_unused();
  upkeep_.note_disks();
  if (changed_) changed_();
}

void Exports::warn_of_mixed_sharing() const {
  std::map<const Volume*, const Export*> first_writable;
  for (const auto& [name, entry] : table_.named()) {
    const Export* one = entry.exported.get();
    if (one == nullptr || one->read_only) continue;
    const Export& first = *first_writable.emplace(one->volume.get(), one).first->second;
    if (first.shared == one->shared) continue;
    log::warning(
        "the exports {} and {} are one disk, but only one is 'shared', so a writer on either keeps "
        "those on the other out",
        first.name, name);
  }
}

void Exports::do_chores() {
  if (volumes_.refresh_sizes()) attachments_.report_sizes();
  attachments_.report_throttling();
  retries_.try_again();
  snapshots_.finish_rollbacks();
  upkeep_.note_disks();
  upkeep_.survey_due();
  table_.forget_unused();
  volumes_.close_unused();
  chores_.start(kUpkeepInterval);
}

void Exports::stop(std::function<void(bool)> done) {
  has_stopped_ = true;
  chores_.cancel();
  preparation_.reset();
  upkeep_.stop();
  runner_.stop();
  const auto is_all_safe = std::make_shared<bool>();
  Join all_stopped([is_all_safe, done = std::move(done)] { done(*is_all_safe); });
  moves_.stop(all_stopped.add_part());
  opener_.stop();
  attachments_.stop();
  freezes_.thaw_all("the daemon is stopping");
  for (const ExportEntry& entry : table_.entries()) {
    if (entry.exported)
      entry.exported->throttle->set({});  // What is in flight has only seconds left.
  }
  table_ = {};
  volumes_.close_all([is_all_safe, finish = all_stopped.add_part()](bool is_safe) {
    *is_all_safe = is_safe;
    finish();
  });
}

}  // namespace farblk
