#include "daemon/exports/store_upkeep.h"

#include <ranges>

#include "core/log.h"
#include "daemon/exports/snapshot_label.h"

namespace farblk {
namespace {

constexpr std::size_t kSurveysAtOnce = 4;  // Each takes a thread.

bool can_be_surveyed(const ExportEntry& entry) {
  return entry.exported && !entry.snapshot && !entry.exported->volume->is_out_of_reach();
}

}  // namespace

std::optional<ExportDefinition> StoreUpkeep::with_disks_noted(const ExportEntry& entry) const {
  if (entry.origin != ExportOrigin::store) return std::nullopt;
  const DiskPast past = entry.exported ? past_of(*entry.exported->volume) : entry.past;
  const auto& facts = entry.snapshot;
  const ExportEntry* origin = facts ? parts_.table.named(facts->export_name) : nullptr;
  const bool can_be_tied = facts && facts->export_disk_id.empty() && origin != nullptr &&
                           origin->exported && is_origin_of(*origin, *facts);
  const bool has_origin_moved = origin != nullptr && origin->spec.target != facts->export_target &&
                                is_origin_of(*origin, *facts);
  const bool has_moved = entry.place_of_disk() != entry.spec.target;
  if (past == entry.past && !can_be_tied && !has_moved && !has_origin_moved) return std::nullopt;
  ExportDefinition noted = entry;
  if (has_moved) noted.spec.move_to(entry.place_of_disk());
  if (auto& snapshot = noted.snapshot; snapshot && has_origin_moved)
    snapshot->export_target = origin->spec.target;
  noted.past = past;
  if (auto& snapshot = noted.snapshot; snapshot && can_be_tied)
    tie_to_origin(*snapshot, *origin->exported->volume);
  return noted;
}

// Backwards, so that snapshots come before their export: an untied one fits only an untied export.
void StoreUpkeep::note_disks() try {
  if (is_noting_disks_ || !may_work()) return;
  for (const auto& [name, entry] : parts_.table.named() | std::views::reverse) {
    const auto noted = with_disks_noted(entry);
    if (!noted || parts_.locks.is_locked(name)) continue;
    if (!entry.past.disk_id.empty() && noted->past.disk_id != entry.past.disk_id)
      log::info("export {}: its disk now has the id {}", name, noted->past.disk_id);
    commands_.record(*noted, "", [this](const Error* error) {
      is_noting_disks_ = false;
      error != nullptr ? log::warning("{}", error->what()) : note_disks();
    });
    is_noting_disks_ = true;
    return;
  }
} catch (const Error& error) {
  log::warning("{}", error.what());
}

void StoreUpkeep::survey_due() {
  if (!may_work() || !due_.empty()) return;
  std::erase_if(surveyed_, [](const auto& one) { return one.second.expired(); });
  for (const auto& [name, entry] : parts_.table.named()) {
    if (!can_be_surveyed(entry) || surveys_.contains(name)) continue;
    if (entry.exported->volume->has_other_servers() || !surveyed_.contains(name))
      due_.push_back(name);
  }
  survey_next();
}

void StoreUpkeep::survey_next() {
  while (!due_.empty() && surveys_.size() < kSurveysAtOnce) {
    const std::string name = std::move(due_.front());
    due_.pop_front();
    survey_now(name, [] {});
  }
}

void StoreUpkeep::survey_now(const std::string& name, const std::function<void()>& done) {
  const ExportEntry* entry = parts_.table.named(name);
  if (!may_work() || entry == nullptr || !can_be_surveyed(*entry)) return done();
  const auto place = surveys_.emplace(name, nullptr);
  place->second = std::make_unique<SnapshotSurvey>(
      parts_, commands_, *entry,
      [this, place, exported = std::weak_ptr(entry->exported), done](bool is_complete) {
        if (is_complete) surveyed_[place->first] = exported;
        surveys_.erase(place);
        survey_next();
        done();
      });
}

void StoreUpkeep::stop() {
  has_stopped_ = true;
  due_.clear();
  surveys_.clear();
}

}  // namespace farblk
