#include "daemon/exports/export_commands.h"

#include <fmt/ranges.h>

#include "core/log.h"
#include "core/net/uri.h"
#include "daemon/exports/snapshot_label.h"

namespace farblk {
namespace {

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

std::string ExportCommands::list_snapshots(const std::string& name) const {
  std::vector<std::string> names;
  for (const ExportEntry* entry : parts_.table.snapshots_of(name))
    names.push_back(printable(entry->spec.name));
  return fmt::to_string(fmt::join(names, ", "));
}

void ExportCommands::add(const AddRequest& request, const Done& done) {
  ExportDefinition definition{
      .spec = request.spec,
      .origin = request.is_stored ? ExportOrigin::store : ExportOrigin::control_socket,
      .place = "the attribute add_export"};
  ExportSpec& spec = definition.spec;
  const std::string action = "cannot add the export " + printable(spec.name);
  runner_.require_free(spec.name, action);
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
    const ExportEntry& entry = runner_.intact(request.origin, action);
    origin = entry.exported->volume;
    if (spec.sector_size == 0) spec.sector_size = entry.spec.sector_size;
    definition.past = {true, "", origin->notes().sector_size};
  }

  auto change = runner_.begin(definition, action, {.volume = origin.get()});
  if (request.is_stored) {
    change->steps().then_aside(
        [&storages = parts_.storages, target = spec.target] { storages.check_lasts(target); });
  }
  if (creates) {
    change->make_disk(runner_.prepare_disk({spec.target, origin ? origin->storage() : nullptr,
                                            request.size, request.preallocate},
                                           action),
                      origin);
  }
  change->open_disk();
  change->tie_to_disk();
  change->publish();
  runner_.run(std::move(change), "added", done);
}

void ExportCommands::accept_disk(const std::string& name, const Done& done) {
  const std::string action = "cannot accept the disk of " + printable(name);
  const ExportEntry& entry = parts_.table.existing(name, action);
  if (entry.spec.target.empty()) throw Error(EBADMSG, action, entry.obstacle);
  ExportDefinition wanted = entry;
  if (!entry.exported)
    wanted.past = entry.snapshot ? DiskPast{true, "", entry.past.sector_size} : DiskPast();
  if (auto& snapshot = wanted.snapshot) {
    const ExportEntry& origin = runner_.available(snapshot->export_name, action);
    snapshot->export_target = origin.spec.target;
    tie_to_origin(*snapshot, *origin.exported->volume);
  }
  auto change = runner_.begin(wanted, action);
  if (!entry.exported) {
    change->open_disk();
    change->tie_to_disk();
  }
  change->publish();
  runner_.run(std::move(change), "an operator has accepted its disk", done);
}

void ExportCommands::record(const ExportDefinition& definition, std::string success,
                            const Done& done) {
  auto change =
      runner_.begin(definition, "cannot store the record of " + printable(definition.spec.name));
  const ExportEntry* present = parts_.table.named(definition.spec.name);
  if (present == nullptr || present->spec.target != definition.spec.target) change->open_disk();
  if (present == nullptr) change->tie_to_disk();
  change->publish();
  runner_.run(std::move(change), std::move(success), done);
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

  auto change = runner_.begin(wanted, action);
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
  runner_.run(std::move(change), fmt::format("set {}", fmt::join(options, " ")), done);
}

void ExportCommands::remove(const std::string& name, Removal removal, const Done& done) {
  const std::string action = "cannot remove the export " + printable(name);
  const ExportEntry& entry = parts_.table.existing(name, action);
  if (removal != Removal::of_any_kind) {
    refuse_if_in_settings(entry, action);
    if (entry.snapshot)
      throw Error(EINVAL, action, "it is a snapshot", "use 'farblk snapshot delete'");
  }
  if (removal == Removal::if_unused) refuse_if_moving(entry, action);
  auto change = runner_.begin(entry, action, {.covers_snapshots = true});
  if (removal == Removal::if_unused) {
    if (const std::string left = list_snapshots(name); !left.empty()) {
      throw Error(ENOTEMPTY, action, "it has the snapshots " + left,
                  "delete them first, or keep them with --force");
    }
    change->require_no_users(kForceFix);
  }
  change->withdraw();
  runner_.run(std::move(change), "removed", done);
}

void ExportCommands::erase(const std::string& name, bool force, const Done& done) {
  const std::string action = "cannot delete the export " + printable(name);
  const ExportEntry& entry = runner_.available(name, action);
  refuse_if_in_settings(entry, action);
  if (entry.snapshot)
    throw Error(EINVAL, action, "it is a snapshot", "use 'farblk snapshot delete'");
  refuse_if_moving(entry, action);
  runner_.require_only_name(entry, action);
  const bool can_keep_snapshots = !is_address(entry.place_of_disk());  // Ceph's are in the image.
  std::vector<const ExportEntry*> snapshots;
  for (const ExportEntry* snapshot : parts_.table.snapshots_of(name)) {
    runner_.require_only_name(*snapshot, action);
    if (snapshot->exported && rules_of(parts_.table, *snapshot) != nullptr) {
      snapshots.push_back(snapshot);
    } else if (!force || !can_keep_snapshots) {
      throw Error(
          ENOTEMPTY, action,
          fmt::format("its snapshot {} is unavailable or orphaned", printable(snapshot->spec.name)),
          can_keep_snapshots ? "delete that first, or keep it with --force" : "delete that first");
    }
  }
  const std::shared_ptr<Volume>& volume = entry.exported->volume;
  auto change = runner_.begin(
      entry, action, {.covers_snapshots = true, .volume = volume.get(), .has_volume_alone = true});
  if (!force) change->require_no_users(kForceFix, ExportChange::Users::of_snapshots_too);
  change->prepare_erasure(volume);
  for (const ExportEntry* snapshot : snapshots)
    change->require_no_other_use(*snapshot->exported->volume);
  for (const ExportEntry* snapshot : snapshots) change->erase(*snapshot, false);
  change->erase_own_disk(false);
  runner_.run(std::move(change), "deleted", done);
}

// Clients know it by its name, and would not find it again.
void ExportCommands::rename(const std::string& name, const std::string& new_name,
                            const Done& done) {
  const std::string action = "cannot rename the export " + printable(name);
  const ExportEntry& entry = parts_.table.existing(name, action);
  refuse_if_in_settings(entry, action);
  if (entry.snapshot) throw Error(EINVAL, action, "it is a snapshot", "rename its export");
  if (entry.origin != ExportOrigin::store)
    throw Error(EPERM, action, "it is not stored", "remove it, and use 'farblk export add'");
  if (entry.spec.target.empty()) throw Error(EBADMSG, action, entry.obstacle);
  refuse_if_moving(entry, action);
  check_new_name(new_name, action);
  runner_.require_free(new_name, action);
  for (const auto& [other, other_entry] : parts_.table.named()) {
    if (other.starts_with(new_name + "@"))
      throw Error(EEXIST, action, printable(other) + " is in the way",
                  "delete that, or choose another name");
    if (!other.starts_with(name + "@")) continue;
    if (other_entry.spec.target.empty()) throw Error(EBADMSG, action, other_entry.obstacle);
    if (!can_have_snapshot(new_name, other_entry.snapshot_name()))
      throw Error(EINVAL, action, "the name is too long for its snapshot " + printable(other));
  }
  auto change = runner_.begin(entry, action, {.covers_snapshots = true});
  change->require_no_users("unmap it first", ExportChange::Users::of_snapshots_too);
  change->rename(new_name);
  runner_.run(std::move(change), "renamed to " + new_name, done);
}

}  // namespace farblk
