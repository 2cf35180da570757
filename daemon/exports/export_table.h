#pragma once

#include <map>

#include "daemon/exports/export_entry.h"

namespace farblk {

// Which exports there are. It opens nothing and decides nothing. Control thread only.
class ExportTable {
 public:
  using Entries = std::map<std::string, ExportEntry>;
  // All that comes from the settings.
  struct Contents {
    Entries named;
    std::optional<ExportSpec> search_path;
  };

  void install(Contents contents);  // In the place of what came from the settings before.
  void put(ExportEntry entry);      // In the place of any with its name.
  void erase(const std::string& name) { named_.erase(name); }
  void note_disk_key(const std::string& name, std::string key);
  const ExportEntry& add_found(ExportEntry entry) { return found_.emplace_back(std::move(entry)); }
  void forget_unused();  // Those under the search path that nobody has open or holds.

  const Entries& named() const { return named_; }
  const ExportEntry* named(const std::string& name) const;  // Or null.
  // The same, but throws an Error that begins with `action`.
  const ExportEntry& existing(const std::string& name, const std::string& action) const;
  const std::vector<ExportEntry>& found() const { return found_; }  // Under the search path.
  std::vector<ExportEntry> entries() const;                         // Of both kinds.
  std::size_t size() const { return named_.size() + found_.size(); }
  const std::optional<ExportSpec>& search_path() const { return search_path_; }

  std::vector<const ExportEntry*> named_for(const Volume* volume) const;
  std::vector<const ExportEntry*> snapshots_of(const std::string& name) const;

 private:
  void complete(ExportEntry& entry) const;

  Entries named_;
  std::vector<ExportEntry> found_;
  std::optional<ExportSpec> search_path_;
};

}  // namespace farblk
