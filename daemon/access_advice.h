// What to tell an operator whose plain network listener has exports that no other machine may use.
#pragma once

#include <set>

#include "daemon/exports/export_entry.h"

namespace farblk {

class ExportTable;

// Whether it is left to the default. A snapshot is not: it follows its export.
bool lacks_rules(const ExportDefinition& definition);

class AccessAdvice {
 public:
  AccessAdvice() = default;
  explicit AccessAdvice(const std::vector<std::string>& listeners);  // May block for a host's name.

  bool is_needed() const { return !listener_.empty(); }
  // Both are empty if there is nothing to say.
  std::string about(const ExportDefinition& definition) const;
  std::string about_search_path(const std::optional<ExportSpec>& search_path) const;
  // Warns of those that had no advice at the last call.
  void log_news(const ExportTable& table);

 private:
  std::string text(std::string_view subject, std::string_view how) const;

  std::string listener_;  // One that other machines can reach without proving who they are.
  std::set<std::string> advised_;
  bool has_advised_on_search_path_ = false;
};

}  // namespace farblk
