#include "daemon/exports/export_change.h"

#include "core/log.h"

namespace farblk {
namespace {

// A client that has just disconnected still counts for a moment.
constexpr std::chrono::milliseconds kLeavingUserPatience{500};
constexpr std::chrono::seconds kClosingPatience{5};

}  // namespace

DiskPast past_of(Volume& volume) { return {true, volume.id(), volume.notes().sector_size}; }

ExportChange::ExportChange(const ExportParts& parts, ExportDefinition definition,
                           std::string action, NameLocks::Scope scope)
    : parts_(parts),
      definition_(std::make_shared<ExportDefinition>(std::move(definition))),
      steps_(parts.control, std::move(action)) {
  scope.name = definition_->spec.name;
  if (definition_->origin == ExportOrigin::store) {
    parts.store->require_taken();
    definition_->place = parts.store->place_of(scope.name);
  }
  lock_ = parts.locks.lock(std::move(scope));
}

void ExportChange::require_no_users(std::string fix, Users whose) {
  lock_->keeps_users_out = true;
  lock_->keeps_users_of_snapshots_out = whose == Users::of_snapshots_too;
  const auto users = [this, whose] {
    const std::string& name = definition_->spec.name;
    const ExportEntry* entry = parts_.table.named(name);
    using enum Attachments::Names;
    std::string who = entry != nullptr && entry->exported
                          ? parts_.attachments.describe_users(*entry->exported,
                                                              lock_->has_volume_alone ? all : own)
                          : "";
    if (whose == Users::of_export) return who;
    for (const ExportEntry* snapshot : parts_.table.snapshots_of(name)) {
      if (who.empty() && snapshot->exported &&
          !parts_.attachments.describe_users(*snapshot->exported).empty())
        who = fmt::format("its snapshot {} is open", printable(snapshot->spec.name));
    }
    return who;
  };
  steps_.then_wait_for([users] { return users().empty(); }, kLeavingUserPatience);
  steps_.then([users, fix = std::move(fix)] {
    if (const std::string who = users(); !who.empty()) throw Error(EBUSY, "it is in use", who, fix);
  });
}

// After a crash, a tentative record counts if its disk exists.
void ExportChange::make_disk(const std::shared_ptr<NewDisk>& disk,
                             const std::shared_ptr<Volume>& origin) {
  lock_->new_file = is_address(definition_->spec.target) ? "" : definition_->spec.target;
  steps_.then_aside([disk] { disk->begin(); });
  steps_.on_failure_aside(
      [store = parts_.store, name = definition_->spec.name] { store->remove(name); });
  steps_.on_failure_aside([disk] { disk->discard(); });
  if (origin && disk->own_pause()) {
    steps_.then_aside([disk] { disk->copy_origin(); });
    steps_.then([this, disk] { note_moment(disk->own_pause().value_or(Duration())); });
  } else if (origin) {
    copy_in_standstill(disk, origin);
  }
  steps_.then_aside([disk, definition = definition_, store = parts_.store] {
    definition->made_id = disk->finish();
    store->save_tentatively(*definition);
    disk->publish();
  });
}

// The copy is synced only after the gate has opened: later writes cannot change it any more.
void ExportChange::copy_in_standstill(const std::shared_ptr<NewDisk>& disk,
                                      const std::shared_ptr<Volume>& origin) {
  steps_.on_failure([this] { standstill_.reset(); });
  steps_.then_await([this, origin](const Done& next) {
    standstill_ =
        parts_.standstills.begin({origin}, [this, next](TimePoint since, const Error* error) {
          still_since_ = since;
          next(error);
        });
  });
  steps_.then_aside([disk] { disk->copy_origin(); });
  steps_.then([this] {
    standstill_.reset();
    note_moment(parts_.control.now() - still_since_);
  });
}

void ExportChange::note_moment(Duration pause) {
  auto& snapshot = definition_->snapshot;
  if (!snapshot) return;
  const std::uint64_t now =
      std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
  snapshot->taken_at = now / std::micro::den;
  snapshot->taken_at_fraction = now % std::micro::den;
  snapshot->pause = std::chrono::duration_cast<std::chrono::microseconds>(pause);
}

void ExportChange::open_disk() {
  steps_.then_await([this](const Done& next) {
    parts_.opener.open(
        *definition_, kLivePatience,
        lifeline_.guard([this, next](std::shared_ptr<const Export> opened, const Error* error) {
          exported_ = std::move(opened);
          next(error);
        }));
  });
  steps_.then([this] { parts_.locks.add_volume(lock_, *exported_->volume); });
}

void ExportChange::tie_to_disk() {
  steps_.then([this] {
    definition_->past = past_of(*exported_->volume);
    definition_->rewrites = exported_->volume->notes().rewrites;
    for (const ExportEntry* entry : parts_.table.snapshots_of(definition_->spec.name)) {
      if (entry->snapshot && !is_origin_of({*definition_, exported_}, *entry->snapshot))
        warn_of_orphan(entry->spec.name);
    }
  });
}

// Once a change shows in a folder, taking it back could fail just as well.
void ExportChange::commit(Procedure::Work work, bool is_final) {
  steps_.then_aside([work = std::move(work), late = late_failure_, is_final] {
    try {
      work();
    } catch (const NotDurable& error) {
      *late = error;
    } catch (const Error& error) {
      if (!is_final) throw;
      *late = error;
    }
  });
}

void ExportChange::announce() {
  steps_.then_await([this](const Done& next) { parts_.changed([next] { next(nullptr); }); });
}

void ExportChange::publish() {
  if (definition_->origin == ExportOrigin::store)
    commit([definition = definition_, store = parts_.store] { store->save(*definition); });
  steps_.then([this] {
    const ExportEntry* earlier = parts_.table.named(definition_->spec.name);
    parts_.table.put({*definition_, exported_, earlier != nullptr ? earlier->obstacle : ""});
  });
  announce();
}

void ExportChange::rename(const std::string& new_name) {
  const std::string old_name = definition_->spec.name;
  new_name_ = parts_.locks.lock({.name = new_name, .covers_snapshots = true});
  ExportDefinition renamed = *definition_;
  renamed.spec.name = new_name;
  commit([store = parts_.store, old_name, renamed] { store->rename(old_name, renamed); });
  steps_.then([this, old_name, new_name] {
    auto entries = parts_.table.snapshots_of(old_name);
    entries.push_back(&parts_.table.existing(old_name, "cannot find it"));
    for (const ExportEntry* present : entries) {
      ExportEntry entry = *present;
      parts_.table.erase(entry.spec.name);
      entry.spec.name.replace(0, old_name.size(), new_name);
      entry.place = parts_.store->place_of(entry.spec.name);
      if (entry.snapshot) entry.snapshot->export_name = new_name;
      if (entry.exported) {
        const auto exported = std::make_shared<Export>(*entry.exported);
        exported->name = entry.spec.name;
        entry.exported = exported;
      }
      parts_.table.put(std::move(entry));
    }
  });
  announce();
}

void ExportChange::require_no_other_use(const Volume& volume) {
  steps_.then_aside([storage = volume.storage()] { storage->refuse_if_used_otherwise(); });
}

void ExportChange::prepare_erasure(const std::shared_ptr<Volume>& volume) {
  steps_.then_aside([storage = volume->storage(), definition = definition_] {
    const auto [target, made_id] = storage->prepare_removal();
    definition->spec.target = target;
    definition->made_id = made_id;
  });
}

void ExportChange::erase(const ExportDefinition& snapshot, bool is_best_effort) {
  erase(std::make_shared<ExportDefinition>(snapshot), is_best_effort);
}

// With the mark in its record, the next start finishes a deletion that a crash has cut short.
void ExportChange::erase(const std::shared_ptr<ExportDefinition>& disk, bool is_best_effort) {
  commit([&storages = parts_.storages, store = parts_.store, disk, before = *disk, is_best_effort] {
    try {
      if (disk->origin == ExportOrigin::store) store->save_tentatively(*disk);
    } catch (const Error& error) {
      log::warning("{}", error.what());  // A full filesystem is just when this has to work.
    }
    try {
      storages.remove(disk->spec.target, disk->made_id, disk->past.disk_id);
    } catch (const Error& error) {
      if (is_best_effort) return log::warning("{}", error.what());
      // With the mark, a start at which its filesystem is missing would forget the export.
      if (disk->origin == ExportOrigin::store && storages.exists(disk->spec.target, disk->made_id))
        store->save(before);
      throw;
    }
  });
  withdraw(disk, true);
}

void ExportChange::withdraw(const std::shared_ptr<ExportDefinition>& definition, bool is_deleted) {
  const std::string name = definition->spec.name;
  if (definition->origin == ExportOrigin::store)
    commit([store = parts_.store, name] { store->remove(name); }, is_deleted);
  steps_.then([this, name] {
    const ExportEntry* entry = parts_.table.named(name);
    const Volume* volume =
        entry != nullptr && entry->exported ? entry->exported->volume.get() : nullptr;
    if (volume != nullptr && parts_.table.named_for(volume).size() == 1)
      closing_volume_ = parts_.volumes.watch(*volume);
    parts_.table.erase(name);
    if (name == lock_->name) lock_->keeps_users_out = lock_->keeps_users_of_snapshots_out = false;
  });
  announce();
  // So that the caller can hand the disk to another program, or export it with other options.
  steps_.then_wait_for(
      [this] {
        parts_.volumes.close_unused();
        return !closing_volume_.holds();
      },
      kClosingPatience);
}

void ExportChange::run(Done done) {
  steps_.run([late = late_failure_, name = definition_->spec.name,
              done = std::move(done)](const Error* error) {
    if (error != nullptr || !*late) return done(error);
    const Error unsure((*late)->code(),
                       fmt::format("the change to {} is in force, but may not outlast a power cut",
                                   printable(name)),
                       (*late)->what());
    done(&unsure);
  });
}

}  // namespace farblk
