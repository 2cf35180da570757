#include "daemon/exports/export_opener.h"

#include <algorithm>

namespace farblk {
namespace {

// Each export uses at most one at a time, so this many would have to hang before others wait.
constexpr std::size_t kMostFinders = 1024;

void check_is_same_disk(const ExportDefinition& definition, const Volume& volume) {
  const std::string& earlier = definition.past.disk_id;
  if (earlier.empty() || earlier == volume.id() ||
      volume.storage()->may_replace(earlier, definition.spec.target)) {
    return;
  }
  throw Error(
      EXDEV, "cannot open " + printable(definition.spec.target),
      fmt::format("it is now the disk '{}', and the export was made for '{}'",
                  printable(volume.id()), printable(earlier)),
      fmt::format(
          "add the export anew with a name from /dev/disk/by-id or with id=; if this disk is "
          "the right one, run 'farblk set exports/{}/accept_disk 1'",
          printable(definition.spec.name)));
}

}  // namespace

ExportOpener::ExportOpener(EventLoop& control, Storages& storages, VolumeSet& volumes,
                           ExportTable& table, Duration slow_request, Duration outage_limit)
    : storages_(storages),
      volumes_(volumes),
      table_(table),
      slow_request_(slow_request),
      outage_limit_(outage_limit),
      finders_(control, kMostFinders) {}

void ExportOpener::find(const Attempt& attempt, const Opened& done) {
  finders_.fetch([&storages = storages_,
                  target = attempt.definition.spec.target] { return storages.find(target); },
                 [=, this](const std::shared_ptr<Source>& source, const Error* error) {
                   const ExportDefinition& definition = attempt.definition;
                   if (error != nullptr) return done(nullptr, error);
                   try {
                     check_is_no_snapshot(definition.spec, definition.spec.target);
                   } catch (const Error& refusal) {
                     return done(nullptr, &refusal);
                   }
                   table_.note_disk_key(definition.spec.name, source->key());
                   open(source, attempt, done);
                 });
}

// A crash, or a config file that nobody has edited, leaves an export with the path from before its
// move. Whoever names that path anew means the old storage, and is refused.
std::optional<ExportOpener::Attempt> ExportOpener::follow(Attempt attempt, const Error& error) {
  constexpr int kMostHops = 8;
  const auto* moved = dynamic_cast<const Moved*>(&error);
  if (moved == nullptr || !moved->record || ++attempt.hops > kMostHops) return std::nullopt;
  ExportDefinition& definition = attempt.definition;
  const Placement placement = Placement::from(*moved->record);
  const std::string id = volume_id_in(*moved->record);
  if (std::ranges::count(placement.names, definition.spec.name) == 0 ||
      (definition.origin != ExportOrigin::settings && definition.past.disk_id != id))
    return std::nullopt;
  definition.spec.move_to(placement.place);
  attempt.forwarded = moved->record;
  return attempt;
}

void ExportOpener::open(const std::shared_ptr<Source>& source, const Attempt& attempt,
                        const Opened& done) {
  const ExportDefinition& definition = attempt.definition;
  const ExportSpec& spec = definition.spec;
  VolumeRequest request{.name = spec.name,
                        .target = spec.target,
                        .read_only = spec.read_only,
                        .direct = spec.direct,
                        .is_raw = spec.is_raw,
                        .id = spec.id,
                        .sector_size = spec.sector_size,
                        .past = definition.past,
                        .patience = attempt.patience,
                        .is_found = definition.origin == ExportOrigin::search_path};
  if (attempt.forwarded) request.forwarded = *attempt.forwarded;
  volumes_.open(source, request, [=, this](std::shared_ptr<Volume> volume, const Error* error) {
    if (error != nullptr) {
      const auto next = follow(attempt, *error);
      return next ? find(*next, done) : done(nullptr, error);
    }
    try {
      // Once more, since the target may be a link.
      if (const auto file = volume->storage()->image_file())
        check_is_no_snapshot(attempt.definition.spec, file->path);
      check_is_same_disk(attempt.definition, *volume);
      if (attempt.forwarded && volume_id_in(*attempt.forwarded) != volume->id()) {
        throw Error(EXDEV, "it has been moved to " + printable(attempt.definition.spec.target),
                    "that is another disk now",
                    "name that path in the export, if it is the right one");
      }
    } catch (const Error& refusal) {
      return done(nullptr, &refusal);
    }
    done(make_export(attempt, std::move(volume)), nullptr);
  });
}

void ExportOpener::check_is_no_snapshot(const ExportSpec& spec, const std::string& path) const {
  if (spec.read_only || path.find('@') == std::string::npos) return;
  for (const auto& [name, entry] : table_.named()) {
    if (!entry.snapshot || entry.spec.target != path) continue;
    throw Error(EROFS, "its file is the snapshot " + printable(name), "that must not change",
                "make a writable clone with 'farblk export add --from'");
  }
}

std::shared_ptr<const Export> ExportOpener::make_export(const Attempt& attempt,
                                                        std::shared_ptr<Volume> volume) const {
  const ExportDefinition& definition = attempt.definition;
  const ExportSpec& spec = definition.spec;
  const ExportEntry* earlier =
      definition.origin != ExportOrigin::search_path ? table_.named(spec.name) : nullptr;
  const bool has_predecessor = earlier != nullptr && earlier->exported;
  const auto made = std::make_shared<Export>(has_predecessor ? *earlier->exported : Export());
  made->name = spec.name;
  made->read_only = spec.read_only || volume->storage()->geometry().read_only;
  made->shared = spec.shared;
  made->sync = spec.sync;
  made->storage_id = attempt.forwarded ? "" : volume->storage()->own_id();
  made->volume = std::move(volume);
  made->slow_request = slow_request_;
  made->outage_limit = outage_limit_;
  if (!has_predecessor) made->apply_live_options(spec);
  return made;
}

std::vector<ExportDefinition> in_opening_order(std::vector<ExportDefinition> definitions) {
  std::ranges::stable_partition(definitions, [](const auto& one) { return !one.spec.read_only; });
  return definitions;
}

}  // namespace farblk
