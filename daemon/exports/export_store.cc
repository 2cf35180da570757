#include "daemon/exports/export_store.h"

#include <algorithm>

#include "core/log.h"
#include "daemon/volume/volume_record.h"

namespace farblk {
namespace {

// Raise it for anything that an earlier release must not overlook.
constexpr std::uint64_t kExportFormat = 1;
constexpr const char* kRenamedFrom = "renamed-from";

std::string record_name(const std::string& name) {
  return name + std::string(ExportStore::kRecordSuffix);
}

}  // namespace

StateRecord ExportStore::to_record(const ExportDefinition& definition) {
  StateRecord record;
  record.set("export-format", kExportFormat);
  record.set("name", definition.spec.name);
  record.set("target", definition.spec.target);
  const std::vector<std::string> words = definition.spec.option_words();
  record.set("options", words.size());
  for (std::size_t i = 0; i < words.size(); ++i) record.set(fmt::format("option.{}", i), words[i]);
  record.set("inode", definition.made_id);
  record.set("disk", definition.past.disk_id);
  if (definition.past.sector_size != 0) record.set("sector-size", definition.past.sector_size);
  record.set("rewrites", definition.rewrites);
  if (const auto& snapshot = definition.snapshot) {
    record.set("snapshot.export", snapshot->export_name);
    record.set("snapshot.export-target", snapshot->export_target);
    record.set("snapshot.taken-at", snapshot->taken_at);
    record.set("snapshot.pause-us", snapshot->pause.count());
    record.set("snapshot.export-disk", snapshot->export_disk_id);
    record.set("snapshot.export-rewrites", snapshot->export_rewrites);
    record.set("snapshot.taken-at-us", snapshot->taken_at_fraction);
    if (snapshot->rotates) record.set("snapshot.rotates", 1);
  }
  return record;
}

ExportDefinition ExportStore::from_record(const std::string& name, const StateRecord& record) {
  if (const std::uint64_t format = record.number("export-format"); format > kExportFormat) {
    throw Error(
        EPROTO, "cannot read its record",
        fmt::format("it has format {}, and this release reads up to {}", format, kExportFormat),
        "use the release of farblk that wrote it");
  }
  if (record.text("name") != name) record.reject("it belongs to another export");
  ExportDefinition definition{.spec = {.name = name, .target = record.text("target")},
                              .origin = ExportOrigin::store,
                              .made_id = record.text("inode")};
  std::vector<std::string> words;
  for (std::uint64_t i = 0, count = record.number("options"); i < count; ++i)
    words.push_back(record.text(fmt::format("option.{}", i)));
  const bool is_tied = record.has("disk");  // The oldest records do not name the disk,
  if (!is_tied) std::ranges::replace(words, "allow=local", "allow=unix");  // and mean this by that.
  definition.spec.apply(words);
  definition.past = {true, is_tied ? record.text("disk") : "", stored_sector_size(record)};
  definition.rewrites = is_tied ? record.number("rewrites") : 0;
  definition.spec.check();
  if (record.has("snapshot.export")) {
    definition.snapshot = {
        record.text("snapshot.export"),
        record.text("snapshot.export-target"),
        record.number("snapshot.taken-at"),
        std::chrono::microseconds(record.number("snapshot.pause-us")),
        is_tied ? record.text("snapshot.export-disk") : "",
        is_tied ? record.number("snapshot.export-rewrites") : 0,
        record.has("snapshot.taken-at-us") ? record.number("snapshot.taken-at-us") : 0,
        record.has("snapshot.rotates")};
  }
  return definition;
}

// NOLINTNEXTLINE(misc-no-recursion): once, after a rename that a crash has cut short.
std::vector<ExportEntry> ExportStore::load() {
  std::vector<ExportEntry> entries;
  if (!files_) return entries;
  for (const std::string& file : files_->names()) {
    if (!file.ends_with(kRecordSuffix)) continue;
    const std::string name = file.substr(0, file.size() - kRecordSuffix.size());
    ExportEntry entry;
    try {
      const auto record = files_->load(file);
      if (!record) continue;
      if (record->has(kRenamedFrom) && !obstacle_ && being_renamed_.empty()) {
        being_renamed_ = name;
        finish_renaming();
        return load();
      }
      entry = {from_record(name, *record)};
      if (record->has("tentative") && !settle(entry)) continue;
    } catch (const Error& error) {
      entry = {{.spec = {.name = name}, .origin = ExportOrigin::store}, nullptr, error.what()};
    }
    entry.place = place_of(name);
    entries.push_back(std::move(entry));
  }
  return entries;
}

// Returns whether the export exists.
bool ExportStore::settle(const ExportDefinition& tentative) {
  const bool exists = storages_.exists(tentative.spec.target, tentative.made_id);
  try {
    if (!obstacle_) exists ? save(tentative) : remove(tentative.spec.name);
  } catch (const Error& error) {
    log::warning("{}", error.what());  // The next start comes to the same result.
  }
  return exists;
}

void ExportStore::require_taken() const {
  if (obstacle_) throw Error(*obstacle_);
}

std::string ExportStore::place_of(const std::string& name) const {
  return files_->place_of(record_name(name));
}

void ExportStore::save(const ExportDefinition& definition) {
  finish_renaming();
  files_->save(record_name(definition.spec.name), to_record(definition));
}

void ExportStore::save_tentatively(const ExportDefinition& definition) {
  finish_renaming();
  StateRecord record = to_record(definition);
  record.set("tentative", 1);
  files_->save(record_name(definition.spec.name), record);
}

void ExportStore::remove(const std::string& name) {
  finish_renaming();
  files_->remove(record_name(name));
}

// The first record decides. It says what is left to do, until that is done.
void ExportStore::rename(const std::string& old_name, const ExportDefinition& renamed) {
  finish_renaming();
  const std::lock_guard lock(mutex_);
  StateRecord record = to_record(renamed);
  record.set(kRenamedFrom, old_name);
  try {
    files_->save(record_name(renamed.spec.name), record);
  } catch (const NotDurable&) {
    being_renamed_ = renamed.spec.name;
    throw;
  }
  try {
    finish_renaming(renamed.spec.name, record);
  } catch (const Error& error) {
    being_renamed_ = renamed.spec.name;
    throw NotDurable(error.code(), "cannot rename all its records", error.what());
  }
}

void ExportStore::finish_renaming() try {
  const std::lock_guard lock(mutex_);
  if (being_renamed_.empty()) return;
  if (const auto record = files_->load(record_name(being_renamed_));
      record && record->has(kRenamedFrom)) {
    files_->save(record_name(being_renamed_), *record);  // It may not have been durable.
    finish_renaming(being_renamed_, *record);
  }
  being_renamed_.clear();
} catch (const Error& error) {
  throw Error(error.code(), "cannot finish an earlier rename", error.what());  // Not a NotDurable.
}

void ExportStore::finish_renaming(const std::string& name, StateRecord record) {
  const std::string old_name = record.text(kRenamedFrom);
  for (const std::string& file : files_->names()) {
    if (!file.starts_with(old_name + "@") || !file.ends_with(kRecordSuffix)) continue;
    StateRecord snapshot = files_->load(file).value_or(StateRecord());
    if (!snapshot.has("snapshot.export") || snapshot.text("snapshot.export") != old_name) continue;
    const std::string snapshot_name = name + snapshot.text("name").substr(old_name.size());
    snapshot.set("name", snapshot_name);
    snapshot.set("snapshot.export", name);
    files_->save(record_name(snapshot_name), snapshot);
    files_->remove(file);
  }
  files_->remove(record_name(old_name));
  record.erase(kRenamedFrom);
  files_->save(record_name(name), record);
}

std::vector<ExportDefinition> join_definitions(std::vector<ExportDefinition> of_settings,
                                               const std::vector<ExportEntry>& stored) {
  std::map<std::string_view, std::string_view> stored_places;
  for (const ExportEntry& entry : stored) stored_places.emplace(entry.spec.name, entry.place);
  for (const ExportDefinition& one : of_settings) {
    const auto other = stored_places.find(one.spec.name);
    if (other != stored_places.end()) throw defined_twice(one.spec.name, one.place, other->second);
  }
  for (const ExportEntry& entry : stored) {
    if (!entry.spec.target.empty()) of_settings.push_back(entry);
  }
  return of_settings;
}

}  // namespace farblk
