#include "daemon/exports/snapshot_survey.h"

#include <algorithm>

#include "core/log.h"
#include "daemon/exports/snapshot_label.h"

namespace farblk {
namespace {

// In the place of the id of its origin, so that it is of no disk until an operator says which.
constexpr const char* kUnknownDisk = "?";

}  // namespace

SnapshotSurvey::SnapshotSurvey(const ExportParts& parts, ExportCommands& commands,
                               const ExportEntry& origin, std::function<void(bool)> done)
    : parts_(parts),
      commands_(commands),
      name_(origin.spec.name),
      done_(std::move(done)),
      disk_calls_(parts.control, 1) {
  disk_calls_.fetch(
      [disk = std::weak_ptr(origin.exported->volume->storage())] {
        const auto storage = disk.lock();
        return storage ? storage->find_snapshots() : std::vector<FoundSnapshot>();
      },
      [this, before = snapshots_on_record(), surveyed = std::weak_ptr(origin.exported)](
          const std::vector<FoundSnapshot>& found, const Error* error) {
        if (error != nullptr) log::debug("export {}: {}", name_, error->what());
        // What a command has done meanwhile may or may not be in the list.
        const ExportEntry* now = parts_.table.named(name_);
        if (error != nullptr || now == nullptr || !now->exported ||
            now->exported != surveyed.lock() || parts_.locks.is_any_snapshot_locked(name_) ||
            before != snapshots_on_record()) {
          return std::exchange(done_, {})(false);
        }
        compare(*now, found);
        mend_next();
      });
}

std::vector<std::string> SnapshotSurvey::snapshots_on_record() const {
  std::vector<std::string> ids;
  for (const ExportEntry* entry : parts_.table.snapshots_of(name_)) ids.push_back(entry->made_id);
  return ids;
}

void SnapshotSurvey::compare(const ExportEntry& origin, const std::vector<FoundSnapshot>& found) {
  for (const FoundSnapshot& one : found) {
    const ExportEntry* known = parts_.table.named(name_ + "@" + one.name);
    if (known == nullptr) {
      take_up(origin, one);
    } else if (known->made_id == one.made_id) {
      check_label(origin, *known, one);
    }
  }
  // A file that is missing may come back with its filesystem, and is merely unavailable.
  if (!origin.exported->volume->has_other_servers()) return;
  for (const ExportEntry* entry : parts_.table.snapshots_of(name_)) {
    if (rules_of(parts_.table, *entry) == nullptr || !lies_beside(origin, *entry) ||
        std::ranges::count(found, entry->made_id, &FoundSnapshot::made_id) != 0) {
      continue;
    }
    mendings_.emplace_back([this, name = entry->spec.name, id = entry->made_id](const Done& next) {
      const ExportEntry* still = parts_.table.named(name);
      if (still == nullptr || still->made_id != id) return next(nullptr);
      log::info("the snapshot {} has been deleted elsewhere", name);
      commands_.remove(name, ExportCommands::Removal::of_any_kind, next);
    });
  }
}

void SnapshotSurvey::take_up(const ExportEntry& origin, const FoundSnapshot& found) {
  if (!found.may_be_ours || !flaw_of_new_name(found.name).empty() ||
      !can_have_snapshot(name_, found.name))
    return;
  ExportDefinition snapshot = snapshot_of(origin, found.name);
  const auto has_its_target = [&](const auto& one) {
    return one.second.spec.target == snapshot.spec.target;
  };
  if (std::ranges::any_of(parts_.table.named(), has_its_target)) return;
  const SnapshotLabel label =
      SnapshotLabel::parse(found.label).value_or(SnapshotLabel{.disk_id = kUnknownDisk});
  // Each name of a disk has its own clients.
  const ExportEntry* owner = parts_.table.named(label.export_name);
  if (owner != nullptr && owner != &origin &&
      (!owner->exported || owner->exported->volume == origin.exported->volume))
    return;

  SnapshotFacts facts{
      .export_name = name_,
      .export_target = origin.spec.target,
      .taken_at = found.taken_at_us / std::micro::den,
      .export_disk_id = label.disk_id,
      .export_rewrites = std::min(label.rewrites, origin.exported->volume->notes().rewrites),
      .taken_at_fraction = found.taken_at_us % std::micro::den,
      .rotates = label.rotates};
  const bool is_orphan = !is_origin_of(origin, facts);
  snapshot.snapshot = std::move(facts);
  snapshot.made_id = found.made_id;
  if (label.sector_size != 0) snapshot.past.sector_size = label.sector_size;
  mendings_.emplace_back([this, snapshot, is_orphan](const Done& next) {
    if (parts_.table.named(snapshot.spec.name) != nullptr) return next(nullptr);
    commands_.record(snapshot, "found on its disk", next);
    if (is_orphan) warn_of_orphan(snapshot.spec.name);
  });
}

void SnapshotSurvey::check_label(const ExportEntry& origin, const ExportEntry& snapshot,
                                 const FoundSnapshot& found) {
  const SnapshotLabel wanted = SnapshotLabel::of(snapshot);
  const SnapshotLabel present = SnapshotLabel::parse(found.label).value_or(SnapshotLabel());
  std::string text;
  if (rules_of(parts_.table, snapshot) != nullptr) {
    if (wanted.disk_id == present.disk_id && wanted.rewrites <= present.rewrites) return;
    text = wanted.text();
  } else if (found.label.empty() || wanted.rewrites >= origin.rewrites) {
    // Otherwise the disk has been rewritten since, which nothing else would tell without the state.
    return;
  }
  mendings_.emplace_back([this, storage = origin.exported->volume->storage(), name = found.name,
                          text](const Done& next) {
    disk_calls_.offload([=] { storage->label_snapshot(name, text); }, next);
  });
}

void SnapshotSurvey::mend_next() {
  if (mendings_.empty()) return std::exchange(done_, {})(true);
  const auto mend = std::move(mendings_.front());
  mendings_.pop_front();
  const Done next = lifeline_.guard([this](const Error* error) {
    if (error != nullptr) log::warning("export {}: {}", name_, error->what());
    mend_next();
  });
  try {
    mend(next);
  } catch (const Error& error) {
    next(&error);
  }
}

}  // namespace farblk
