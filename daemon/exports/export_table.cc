#include "daemon/exports/export_table.h"

namespace farblk {

// The disk may have become available while the entry was being made, and must then stay so.
void ExportTable::complete(ExportEntry& entry) const {
  const ExportEntry* current = named(entry.spec.name);
  if (!entry.exported && current != nullptr && current->spec.is_opened_like(entry.spec)) {
    entry.exported = current->exported;
    entry.disk_key = current->disk_key;
  }
  if (!entry.exported) return;
  entry.obstacle.clear();
  entry.exported->apply_live_options(entry.spec);
}

void ExportTable::install(Contents contents) {
  for (auto& [name, entry] : contents.named) complete(entry);
  std::erase_if(named_,
                [](const auto& one) { return one.second.origin == ExportOrigin::settings; });
  for (auto& [name, entry] : contents.named) named_.insert_or_assign(name, std::move(entry));

  const auto before = std::exchange(search_path_, std::move(contents.search_path));
  if (!search_path_ || !before || !search_path_->is_opened_like(*before)) return found_.clear();
  for (ExportEntry& entry : found_) {
    entry.spec.take_live_options(*search_path_);
    entry.exported->apply_live_options(entry.spec);
  }
}

void ExportTable::put(ExportEntry entry) {
  complete(entry);
  const std::string name = entry.spec.name;
  named_.insert_or_assign(name, std::move(entry));
}

void ExportTable::note_disk_key(const std::string& name, std::string key) {
  if (const auto entry = named_.find(name); entry != named_.end())
    entry->second.disk_key = std::move(key);
}

void ExportTable::forget_unused() {
  // A claim's grace period runs only while its volume is open.
  std::erase_if(found_, [](const ExportEntry& entry) {
    return entry.exported.use_count() == 1 && entry.exported->volume->claims().holders().empty();
  });
}

const ExportEntry* ExportTable::named(const std::string& name) const {
  const auto entry = named_.find(name);
  return entry != named_.end() ? &entry->second : nullptr;
}

const ExportEntry& ExportTable::existing(const std::string& name, const std::string& action) const {
  if (const ExportEntry* entry = named(name)) return *entry;
  throw Error(ENOENT, action, fmt::format("there is no '{}'", printable(name)),
              "'farblk export list' shows the names");
}

std::vector<ExportEntry> ExportTable::entries() const {
  std::vector<ExportEntry> all;
  all.reserve(size());
  for (const auto& [name, entry] : named_) all.push_back(entry);
  all.insert(all.end(), found_.begin(), found_.end());
  return all;
}

std::vector<const ExportEntry*> ExportTable::named_for(const Volume* volume) const {
  std::vector<const ExportEntry*> entries;
  for (const auto& [name, entry] : named_) {
    if (entry.exported && entry.exported->volume.get() == volume) entries.push_back(&entry);
  }
  return entries;
}

std::vector<const ExportEntry*> ExportTable::snapshots_of(const std::string& name) const {
  const std::string prefix = name + "@";
  std::vector<const ExportEntry*> entries;
  for (auto next = named_.lower_bound(prefix);
       next != named_.end() && next->first.starts_with(prefix); ++next) {
    const auto& snapshot = next->second.snapshot;
    if (snapshot && snapshot->export_name == name) entries.push_back(&next->second);
  }
  return entries;
}

}  // namespace farblk
