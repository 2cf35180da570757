// The part of ExportCommands that says what each command refuses, and which steps it takes.
#include "daemon/exports/export_commands.h"

#include <fmt/ranges.h>

#include <ranges>

#include "core/log.h"
#include "storage/choice.h"
#include "storage/local/new_image.h"

namespace farblk {
namespace {

constexpr std::string_view kForceFix = "unmap it first, or use --force";

// Such a name is safe as a file's, in a URI's path and on a command line.
void check_new_name(const std::string& name, const std::string& action) {
  constexpr std::size_t kLongestPart = 100;
  std::string why;
  if (name.empty() || name.size() > kLongestPart) {
    why = fmt::format("a name must have 1 to {} bytes", kLongestPart);
  } else if (name.find_first_of("/@") != std::string::npos || printable(name) != name) {
    why = "a name cannot have '/', '@' or a control character in it";
  } else if (name.starts_with('.') || name.starts_with('-')) {
    why = "a name cannot start with '.' or '-'";
  }
  if (!why.empty()) throw Error(EINVAL, action, why);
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

const OwnSnapshots* own_snapshots_of(const ExportEntry& entry) {
  return entry.offer ? VolumeSet::storage_of(*entry.offer->volume).own_snapshots() : nullptr;
}

// Throws if there is none.
std::string path_to_clone(const ExportEntry& origin, const std::string& action) {
  const std::string name = printable(origin.spec.name);
  if (!origin.offer) throw Error(ENOMEDIUM, action, name + " is unavailable", origin.obstacle);
  if (const auto file = VolumeSet::storage_of(*origin.offer->volume).image_file())
    return file->path;
  throw Error(EOPNOTSUPP, action, name + " is not a file, so it has no reflinks",
              kFixWithoutReflinks);
}

DiskPast past_of(Volume& volume) {
  return {true, volume.storage().id(), volume.claims().notes().sector_size};
}

DiskPast past_of_copy(Volume& origin) { return {true, "", past_of(origin).sector_size}; }

void tie_to_origin(SnapshotFacts& snapshot, Volume& origin) {
  snapshot.export_disk_id = origin.storage().id();
  snapshot.export_rewrites = origin.claims().notes().rewrites;
}

// With the mark in its record, the next start finishes a deletion that a crash has cut short.
void delete_file_of(ExportStore& store, const ExportDefinition& snapshot) {
  try {
    store.save_tentatively(snapshot);
  } catch (const Error& error) {
    log::warning("{}", error.what());  // A full filesystem is just when this has to work.
  }
  delete_image(snapshot.spec.target, snapshot.made_inode);
}

}  // namespace

const ExportEntry& ExportCommands::existing(const std::string& name,
                                            const std::string& action) const {
  if (const ExportEntry* entry = table_.named(name)) return *entry;
  throw Error(ENOENT, action, fmt::format("there is no '{}'", printable(name)),
              "'farblk export list' shows the names");
}

void ExportCommands::require_free(const std::string& name, const std::string& action) const {
  if (const ExportEntry* other = table_.named(name))
    throw Error(EEXIST, action, "another export has that name, from " + printable(other->place));
}

std::vector<std::string> ExportCommands::snapshots_of(const std::string& name) const {
  std::vector<std::string> names;
  for (const auto& [other, entry] : table_.named()) {
    if (entry.snapshot && entry.snapshot->export_name == name) names.push_back(printable(other));
  }
  return names;
}

void ExportCommands::add(AddRequest request, const Done& done) {
  ExportSpec& spec = request.spec;
  const std::string action = "cannot add the export " + printable(spec.name);
  check_new_name(spec.name, action);
  require_free(spec.name, action);
  spec.check();
  const bool creates = request.size || !request.origin.empty();
  if (creates && is_address(spec.target)) {
    throw Error(EINVAL, action, "only a file can be created or cloned",
                "make an RBD image with 'rbd create' or 'rbd clone', and add that");
  }
  if (!spec.target.starts_with('/') && !is_address(spec.target))
    throw Error(EINVAL, action, "its target must be an absolute path");
  if (request.preallocate && (!request.size || !request.origin.empty()))
    throw Error(EINVAL, action, "only a new, empty image can be preallocated", "give --size alone");
  // They would get the access rules of a disk that they have nothing to do with.
  if (const auto left = snapshots_of(spec.name); creates && !left.empty()) {
    throw Error(EEXIST, action,
                fmt::format("an earlier one with that name has left {}", fmt::join(left, ", ")),
                "delete those snapshots, or choose another name");
  }
  spec.no_trim = spec.no_trim || request.preallocate;

  CommandRef command = begin({.spec = spec, .origin = ExportOrigin::store}, action, creates);
  if (!is_address(spec.target))
    command->steps->then_aside([path = spec.target] { refuse_private_folder(path); });
  if (!request.origin.empty()) {
    const ExportEntry& origin = existing(request.origin, action);
    path_to_clone(origin, action);
    command->origin = origin.offer->volume;
    ExportSpec& clone = command->definition->spec;
    if (clone.sector_size == 0) clone.sector_size = origin.spec.sector_size;
    command->definition->past = past_of_copy(*command->origin);
  }
  if (creates) {
    plan_image(*command, request.size, request.preallocate);
    plan_opening(*command);
  } else {
    plan_opening(*command);
    // Even a write that fails may take effect.
    command->steps->on_failure_aside([store = store_, name = spec.name] { store->remove(name); });
  }
  plan_tying(*command);
  plan_publishing(*command);
  run(std::move(command), "added", done);
}

void ExportCommands::plan_tying(Command& command) {
  command.steps->then([this, &command] {
    ExportDefinition& definition = *command.definition;
    Volume& volume = *command.offer->volume;
    definition.past = past_of(volume);
    definition.rewrites = volume.claims().notes().rewrites;
    for (const auto& [name, entry] : table_.named()) {
      const auto& snapshot = entry.snapshot;
      if (!snapshot || snapshot->export_name != definition.spec.name ||
          is_origin_of({definition, command.offer}, *snapshot)) {
        continue;
      }
      log::warning(
          "the snapshot {0} stays orphaned, since it may be of another disk; if this disk's "
          "clients may read it, run 'farblk set exports/{0}/accept_disk 1'",
          name);
    }
  });
}

void ExportCommands::accept_disk(const std::string& name, const Done& done) {
  const std::string action = "cannot accept the disk of " + printable(name);
  const ExportEntry& entry = existing(name, action);
  if (entry.spec.target.empty()) throw Error(EBADMSG, action, entry.obstacle);
  ExportDefinition wanted = entry;
  if (!entry.offer)
    wanted.past = entry.snapshot ? DiskPast{true, "", entry.past.sector_size} : DiskPast();
  if (auto& snapshot = wanted.snapshot) {
    const ExportEntry& origin = existing(snapshot->export_name, action);
    if (!origin.offer) throw Error(ENOMEDIUM, action, "its export is unavailable", origin.obstacle);
    snapshot->export_target = origin.spec.target;
    tie_to_origin(*snapshot, *origin.offer->volume);
  }
  CommandRef command = begin(wanted, action);
  if (!entry.offer) {
    plan_opening(*command);
    command->steps->then([&one = *command] { one.definition->past = past_of(*one.offer->volume); });
  }
  plan_publishing(*command);
  run(std::move(command), "an operator has accepted its disk", done);
}

std::optional<ExportDefinition> ExportCommands::with_disks_noted(const ExportEntry& entry) const {
  if (entry.origin != ExportOrigin::store) return std::nullopt;
  ExportDefinition noted = entry;
  if (entry.offer) noted.past = past_of(*entry.offer->volume);
  auto& snapshot = noted.snapshot;
  const ExportEntry* origin = snapshot ? table_.named(snapshot->export_name) : nullptr;
  if (snapshot && snapshot->export_disk_id.empty() && origin != nullptr && origin->offer &&
      is_origin_of(*origin, *snapshot)) {
    tie_to_origin(*snapshot, *origin->offer->volume);
    return noted;
  }
  return noted.past != entry.past ? std::optional(noted) : std::nullopt;
}

// Backwards, so that snapshots come before their export: an untied one fits only an untied export.
void ExportCommands::note_disks() try {
  if (is_noting_disks_ || has_stopped_ || !store_->problem().empty()) return;
  for (const auto& [name, entry] : table_.named() | std::views::reverse) {
    const auto noted = with_disks_noted(entry);
    if (!noted) continue;
    if (!entry.past.disk_id.empty() && noted->past.disk_id != entry.past.disk_id)
      log::info("export {}: its disk now has the id {}", name, noted->past.disk_id);
    CommandRef command = begin(*noted, "cannot note the disk of " + printable(name));
    plan_publishing(*command);
    is_noting_disks_ = true;
    return run(std::move(command), "", [this](const Error* error) {
      is_noting_disks_ = false;
      error != nullptr ? log::warning("{}", error->what()) : note_disks();
    });
  }
} catch (const Error& error) {
  log::warning("{}", error.what());
}

void ExportCommands::add_until_stop(const ExportSpec& spec, const Done& done) {
  const std::string action = "cannot add the export " + printable(spec.name);
  require_free(spec.name, action);
  CommandRef command = begin(
      {.spec = spec, .origin = ExportOrigin::control_socket, .place = "the attribute add_export"},
      action);
  plan_opening(*command);
  plan_tying(*command);
  plan_publishing(*command);
  run(std::move(command), "added", done);
}

void ExportCommands::set(const std::string& name, std::span<const std::string> options,
                         const Done& done) {
  const std::string action = "cannot change the export " + printable(name);
  const ExportEntry& entry = existing(name, action);
  refuse_if_in_settings(entry, action);
  if (entry.spec.target.empty()) throw Error(EBADMSG, action, entry.obstacle);
  const ExportDefinition before = entry;
  ExportDefinition wanted = before;
  const bool has_new_rules = wanted.spec.apply(options);
  refuse_fixed_options(entry, wanted.spec, has_new_rules, action);

  CommandRef command = begin(wanted, action);
  if (before.spec.access.empty() && !wanted.spec.access.empty() &&
      wanted.spec.access.writers.empty() && !wanted.spec.read_only) {
    log::warning(
        "export {}: with allow-ro= alone, nobody may write; allow=default admits those who could",
        name);
  }
  if (wanted.spec.shared != before.spec.shared || wanted.spec.sync != before.spec.sync ||
      (wanted.spec.read_only && !before.spec.read_only)) {
    plan_check_for_users(*command,
                         "'ro', 'shared' and 'sync' change only while nobody uses the export");
  }
  if (entry.offer && !wanted.spec.is_opened_like(before.spec)) plan_opening(*command);
  if (before.origin == ExportOrigin::store)
    command->steps->on_failure_aside([store = store_, before] { store->save(before); });
  plan_publishing(*command);
  run(std::move(command), fmt::format("set {}", fmt::join(options, " ")), done);
}

void ExportCommands::remove(const std::string& name, bool force, const Done& done) {
  const std::string action = "cannot remove the export " + printable(name);
  const ExportEntry& entry = existing(name, action);
  refuse_if_in_settings(entry, action);
  if (entry.snapshot)
    throw Error(EINVAL, action, "it is a snapshot", "use 'farblk snapshot delete'");
  if (table_.has_reserved_name_starting(name + "@")) {
    throw Error(EBUSY, action, "another command is at work on a snapshot of it",
                "try again when that has ended");
  }
  if (const auto left = snapshots_of(name); !force && !left.empty()) {
    throw Error(ENOTEMPTY, action, fmt::format("it has the snapshots {}", fmt::join(left, ", ")),
                "delete them first, or keep them with --force");
  }
  CommandRef command = begin(entry, action);
  if (!force) plan_check_for_users(*command, std::string(kForceFix));
  plan_removal(*command, nullptr);
  plan_wait_for_closing(*command);
  run(std::move(command), "removed", done);
}

void ExportCommands::withdraw(const std::string& name, const Done& done) {
  const std::string action = "cannot remove the export " + printable(name);
  CommandRef command = begin(existing(name, action), action);
  plan_removal(*command, nullptr);
  run(std::move(command), "removed", done);
}

void ExportCommands::create_snapshot(const std::string& export_name, const std::string& name,
                                     const Done& done) {
  const std::string whole_name = export_name + "@" + name;
  const std::string action = "cannot take the snapshot " + printable(whole_name);
  check_new_name(name, action);
  const ExportEntry& origin = existing(export_name, action);
  if (origin.snapshot)
    throw Error(EINVAL, action, "its export is a snapshot itself", "clone that with --from");
  if (export_name.find('/') != std::string::npos || whole_name.size() > ExportStore::kLongestName)
    throw Error(EINVAL, action, "the name of its export is too long, or has a '/' in it");
  require_free(whole_name, action);

  const OwnSnapshots* own = own_snapshots_of(origin);
  CommandRef command =
      begin({.spec = {.name = whole_name,
                      .target = own != nullptr ? own->target_of(name)
                                               : path_to_clone(origin, action) + "@" + name,
                      .read_only = true,
                      .direct = origin.spec.direct,
                      .sector_size = origin.spec.sector_size},
             .origin = ExportOrigin::store,
             .snapshot = SnapshotFacts{export_name, origin.spec.target}},
            action, true);
  command->origin = origin.offer->volume;
  command->definition->past = past_of_copy(*command->origin);
  if (auto& snapshot = command->definition->snapshot) tie_to_origin(*snapshot, *command->origin);
  own != nullptr ? plan_own_snapshot(*command, name) : plan_image(*command, std::nullopt, false);
  plan_opening(*command);
  plan_tying(*command);
  plan_publishing(*command);
  run(std::move(command), "taken", done);
}

void ExportCommands::delete_snapshot(const std::string& export_name, const std::string& name,
                                     bool force, const Done& done) {
  const std::string whole_name = export_name + "@" + name;
  const std::string action = "cannot delete the snapshot " + printable(whole_name);
  const ExportEntry& entry = existing(whole_name, action);
  if (!entry.snapshot) throw Error(EINVAL, action, "it is an export, and no snapshot");
  if (!entry.offer && !force) {
    throw Error(ENOMEDIUM, action, "it is unavailable, so its file might stay behind",
                "mount its filesystem, or use --force");
  }
  if (const std::string other = entry.offer ? other_name_of(*entry.offer) : ""; !other.empty()) {
    throw Error(EBUSY, action, "its file is also exported as " + printable(other),
                "remove that export first");
  }
  CommandRef command = begin(entry, action);
  if (!force) plan_check_for_users(*command, std::string(kForceFix));
  Procedure::Work delete_data;
  if (own_snapshots_of(entry) != nullptr) {
    delete_data = [storage = volumes_.shared_storage_of(*entry.offer->volume),
                   id = entry.made_inode] { storage->own_snapshots()->remove(id); };
  } else if (!is_address(entry.spec.target)) {
    delete_data = [store = store_, snapshot = command->definition] {
      delete_file_of(*store, *snapshot);
    };
  }
  plan_removal(*command, std::move(delete_data));
  plan_wait_for_closing(*command);
  run(std::move(command), "deleted", done);
}

}  // namespace farblk
