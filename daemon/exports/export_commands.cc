#include "daemon/exports/export_commands.h"

#include <fmt/ranges.h>

#include "core/log.h"
#include "daemon/exports/snapshot_label.h"

namespace farblk {
namespace {

constexpr const char* kForceFix = "unmap it first, or use --force";

void check_new_name(const std::string& name, const std::string& action) {
  if (const std::string why = flaw_of_new_name(name); !why.empty())
    throw Error(EINVAL, action, why);
}

void check_stored_addition(const AddRequest& request, const std::string& action) {
  const ExportSpec& spec = request.spec;
  check_new_name(spec.name, action);
  spec.check();
  if (!spec.target.starts_with('/') && !is_address(spec.target))
    throw Error(EINVAL, action, "its target must be an absolute path");
  if (request.preallocate && (!request.size || !request.origin.empty()))
    throw Error(EINVAL, action, "only a new, empty image can be preallocated", "give --size alone");
}

void refuse_if_in_settings(const ExportEntry& entry, const std::string& action) {
  if (entry.origin != ExportOrigin::settings) return;
  throw Error(EPERM, action, "it comes from " + printable(entry.place),
              entry.place == kCommandLine
                  ? "change it there and restart, or make it with 'farblk export add'"
                  : "change it there, and run 'farblkd --reload'");
}

void refuse_fixed_options(const ExportEntry& entry, const ExportSpec& wanted, bool has_new_rules,
                          const std::string& action) {
  const ExportSpec& present = entry.spec;
  std::string_view option;
  if (wanted.direct != present.direct) option = "direct";
  if (wanted.id != present.id) option = "id";
  if (wanted.sector_size != present.sector_size) option = "sector-size";
  if (!option.empty()) {
    throw Error(EINVAL, action, fmt::format("'{}' cannot change while it is exported", option),
                "remove the export and add it again, which keeps its data");
  }
  ExportSpec but_for_limits = wanted;
  but_for_limits.limits = present.limits;
  if (entry.snapshot && (has_new_rules || but_for_limits != present)) {
    throw Error(EINVAL, action, "only the limits of a snapshot can change",
                "it is read-only, and has the access rules of its export");
  }
}

}  // namespace

std::string flaw_of_new_name(const std::string& name) {
  constexpr std::size_t kLongestPart = 100;
  if (name.empty() || name.size() > kLongestPart)
    return fmt::format("a name must have 1 to {} bytes", kLongestPart);
  if (name.find_first_of("/@") != std::string::npos || printable(name) != name)
    return "a name cannot have '/', '@' or a control character in it";
  return name.starts_with('.') || name.starts_with('-') ? "a name cannot start with '.' or '-'"
                                                        : "";
}

bool can_have_snapshot(const std::string& export_name, const std::string& name) {
  return export_name.find('/') == std::string::npos &&
         export_name.size() + 1 + name.size() <= ExportStore::kLongestName;
}

std::unique_ptr<ExportChange> ExportCommands::begin(ExportDefinition definition,
                                                    const std::string& action,
                                                    NameLocks::Scope scope) {
  if (has_stopped_) throw Error(ESHUTDOWN, action, "the daemon is stopping");
  return std::make_unique<ExportChange>(parts_, std::move(definition), action, std::move(scope));
}

void ExportCommands::run(std::unique_ptr<ExportChange> change, std::string success,
                         const Done& done) {
  const auto place = running_.insert(running_.end(), {std::move(change), done});
  place->change->run([this, place, success = std::move(success), done](const Error* error) {
    if (error == nullptr && !success.empty())
      log::info("export {}: {}", place->change->definition().spec.name, success);
    running_.erase(place);
    parts_.volumes.close_unused();
    done(error);
  });
}

void ExportCommands::stop() {
  has_stopped_ = true;
  const Error stopping(ESHUTDOWN, "the daemon is stopping", "the command may or may not be done",
                       "look at 'farblk export list' when it is back");
  for (const Running& command : std::exchange(running_, {})) command.done(&stopping);
}

void ExportCommands::require_free(const std::string& name, const std::string& action) const {
  if (const ExportEntry* other = parts_.table.named(name))
    throw Error(EEXIST, action, "another export has that name, from " + printable(other->place));
}

const ExportEntry& ExportCommands::available(const std::string& name,
                                             const std::string& action) const {
  const ExportEntry& entry = parts_.table.existing(name, action);
  if (entry.exported) return entry;
  throw Error(ENOMEDIUM, action, printable(name) + " is unavailable", entry.obstacle);
}

std::string ExportCommands::list_snapshots(const std::string& name) const {
  std::vector<std::string> names;
  for (const ExportEntry* entry : parts_.table.snapshots_of(name))
    names.push_back(printable(entry->spec.name));
  return fmt::to_string(fmt::join(names, ", "));
}

std::shared_ptr<NewDisk> ExportCommands::prepare_disk(DiskRecipe recipe,
                                                      const std::string& action) const try {
  return parts_.storages.prepare(std::move(recipe));
} catch (const Error& error) {
  throw Error(error.code(), action, error.what());
}

void ExportCommands::add(const AddRequest& request, const Done& done) {
  ExportDefinition definition{
      .spec = request.spec,
      .origin = request.is_stored ? ExportOrigin::store : ExportOrigin::control_socket,
      .place = "the attribute add_export"};
  ExportSpec& spec = definition.spec;
  const std::string action = "cannot add the export " + printable(spec.name);
  require_free(spec.name, action);
  if (request.is_stored) check_stored_addition(request, action);
  const bool creates = request.size || !request.origin.empty();
  // They would get the access rules of a disk that they have nothing to do with.
  if (const std::string left = list_snapshots(spec.name); creates && !left.empty()) {
    throw Error(EEXIST, action, "an earlier one with that name has left " + left,
                "delete those snapshots, or choose another name");
  }
  spec.no_trim |= request.preallocate;
  std::shared_ptr<Volume> origin;
  if (!request.origin.empty()) {
    const ExportEntry& entry = available(request.origin, action);
    origin = entry.exported->volume;
    if (spec.sector_size == 0) spec.sector_size = entry.spec.sector_size;
    definition.past = {true, "", origin->notes().sector_size};
  }

  auto change = begin(definition, action, {.volume = origin.get()});
  if (request.is_stored) {
    change->steps().then_aside(
        [&storages = parts_.storages, target = spec.target] { storages.check_lasts(target); });
  }
  if (creates) {
    change->make_disk(prepare_disk({spec.target, origin ? origin->storage() : nullptr, request.size,
                                    request.preallocate},
                                   action),
                      origin);
  }
  change->open_disk();
  change->tie_to_disk();
  change->publish();
  run(std::move(change), "added", done);
}

void ExportCommands::accept_disk(const std::string& name, const Done& done) {
  const std::string action = "cannot accept the disk of " + printable(name);
  const ExportEntry& entry = parts_.table.existing(name, action);
  if (entry.spec.target.empty()) throw Error(EBADMSG, action, entry.obstacle);
  ExportDefinition wanted = entry;
  if (!entry.exported)
    wanted.past = entry.snapshot ? DiskPast{true, "", entry.past.sector_size} : DiskPast();
  if (auto& snapshot = wanted.snapshot) {
    const ExportEntry& origin = available(snapshot->export_name, action);
    snapshot->export_target = origin.spec.target;
    tie_to_origin(*snapshot, *origin.exported->volume);
  }
  auto change = begin(wanted, action);
  if (!entry.exported) {
    change->open_disk();
    change->tie_to_disk();
  }
  change->publish();
  run(std::move(change), "an operator has accepted its disk", done);
}

void ExportCommands::record(const ExportDefinition& definition, std::string success,
                            const Done& done) {
  auto change = begin(definition, "cannot store the record of " + printable(definition.spec.name));
  if (parts_.table.named(definition.spec.name) == nullptr) {
    change->open_disk();
    change->tie_to_disk();
  }
  change->publish();
  run(std::move(change), std::move(success), done);
}

void ExportCommands::set(const std::string& name, std::span<const std::string> options,
                         const Done& done) {
  const std::string action = "cannot change the export " + printable(name);
  const ExportEntry& entry = parts_.table.existing(name, action);
  refuse_if_in_settings(entry, action);
  if (entry.spec.target.empty()) throw Error(EBADMSG, action, entry.obstacle);
  const ExportSpec& before = entry.spec;
  ExportDefinition wanted = entry;
  const bool has_new_rules = wanted.spec.apply(options);
  refuse_fixed_options(entry, wanted.spec, has_new_rules, action);

  auto change = begin(wanted, action);
  if (before.access.empty() && !wanted.spec.access.empty() && wanted.spec.access.writers.empty() &&
      !wanted.spec.read_only) {
    log::warning(
        "export {}: with allow-ro= alone, nobody may write; allow=default admits those who could",
        name);
  }
  if (wanted.spec.shared != before.shared || wanted.spec.sync != before.sync ||
      (wanted.spec.read_only && !before.read_only)) {
    change->require_no_users("'ro', 'shared' and 'sync' change only while nobody uses the export");
  }
  if (entry.exported && !wanted.spec.is_opened_like(before)) change->open_disk();
  change->publish();
  run(std::move(change), fmt::format("set {}", fmt::join(options, " ")), done);
}

void ExportCommands::remove(const std::string& name, Removal removal, const Done& done) {
  const std::string action = "cannot remove the export " + printable(name);
  const ExportEntry& entry = parts_.table.existing(name, action);
  if (removal != Removal::of_any_kind) {
    refuse_if_in_settings(entry, action);
    if (entry.snapshot)
      throw Error(EINVAL, action, "it is a snapshot", "use 'farblk snapshot delete'");
  }
  auto change = begin(entry, action, {.covers_snapshots = true});
  if (removal == Removal::if_unused) {
    if (const std::string left = list_snapshots(name); !left.empty()) {
      throw Error(ENOTEMPTY, action, "it has the snapshots " + left,
                  "delete them first, or keep them with --force");
    }
    change->require_no_users(kForceFix);
  }
  change->withdraw();
  run(std::move(change), "removed", done);
}

void ExportCommands::create_snapshot(const std::string& export_name, const std::string& name,
                                     const Done& done) {
  const std::string whole_name = export_name + "@" + name;
  const std::string action = "cannot take the snapshot " + printable(whole_name);
  check_new_name(name, action);
  if (parts_.table.existing(export_name, action).snapshot)
    throw Error(EINVAL, action, "its export is a snapshot itself", "clone that with --from");
  if (!can_have_snapshot(export_name, name))
    throw Error(EINVAL, action, "the name of its export is too long, or has a '/' in it");
  require_free(whole_name, action);
  const ExportEntry& origin = available(export_name, action);
  const std::shared_ptr<Volume>& volume = origin.exported->volume;
  const ExportDefinition snapshot = snapshot_of(origin, name);

  auto change = begin(snapshot, action);
  change->make_disk(prepare_disk({.target = snapshot.spec.target,
                                  .origin = volume->storage(),
                                  .snapshot_label = SnapshotLabel::of(snapshot).text()},
                                 action),
                    volume);
  change->open_disk();
  change->tie_to_disk();
  change->publish();
  run(std::move(change), "taken", done);
}

void ExportCommands::delete_snapshot(const std::string& export_name, const std::string& name,
                                     bool force, const Done& done) {
  const std::string whole_name = export_name + "@" + name;
  const std::string action = "cannot delete the snapshot " + printable(whole_name);
  const ExportEntry& entry = parts_.table.existing(whole_name, action);
  if (!entry.snapshot) throw Error(EINVAL, action, "it is an export, and no snapshot");
  if (!entry.exported && !force) {
    throw Error(ENOMEDIUM, action, "it is unavailable, so its file might stay behind",
                "mount its filesystem, or use --force");
  }
  const Volume* volume = entry.exported ? entry.exported->volume.get() : nullptr;
  for (const ExportEntry* other : parts_.table.named_for(volume)) {
    if (other == &entry) continue;
    throw Error(EBUSY, action, "its file is also exported as " + printable(other->spec.name),
                "remove that export first");
  }

  auto change = begin(entry, action, {.volume = volume, .deletes_volume = true});
  if (!force) change->require_no_users(kForceFix);
  change->delete_disk(volume == nullptr);
  change->withdraw();
  run(std::move(change), "deleted", done);
}

}  // namespace farblk
