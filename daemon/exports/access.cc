#include "daemon/exports/access.h"

#include <algorithm>

namespace farblk {

const AccessRules* rules_of(const ExportTable& table, const ExportDefinition& definition) {
  if (definition.spec.target.empty()) return nullptr;
  if (!definition.snapshot) return &definition.spec.access;
  const ExportEntry* origin = table.named(definition.snapshot->export_name);
  return origin != nullptr && is_origin_of(*origin, *definition.snapshot) ? &origin->spec.access
                                                                          : nullptr;
}

Right right_to(const ExportTable& table, const ExportDefinition& definition,
               std::span<const Peer> peers) {
  const AccessRules* rules = rules_of(table, definition);
  if (rules == nullptr || peers.empty()) return Right::none;
  Right right = Right::write;
  for (const Peer& peer : peers) right = std::min(right, rules->right_of(peer));
  return right;
}

std::string only_name_for(const ExportTable& table, std::span<const Peer> peers) {
  std::string only;
  for (const auto& [name, entry] : table.named()) {
    if (entry.snapshot || right_to(table, entry, peers) == Right::none) continue;
    if (!std::exchange(only, name).empty()) return "";
  }
  return only;
}

Admission admission_to(const ExportTable& table, const Export& opened, Right needed) {
  const auto found = std::ranges::find_if(table.found(), [&](const ExportEntry& entry) {
    return entry.exported->is_same_or_successor(opened);
  });
  const bool was_found = found != table.found().end();
  // A disk that has a name is served by the rules of that name, which a search must not get round.
  const auto names =
      was_found ? table.named_for(opened.volume.get()) : std::vector{table.named(opened.name)};
  std::vector<AccessRules> any_of;
  for (const ExportEntry* entry : names) {
    const Export* now = entry != nullptr ? entry->exported.get() : nullptr;
    const bool goes_on = now != nullptr && now->volume == opened.volume &&
                         now->shared == opened.shared && now->sync == opened.sync &&
                         (needed == Right::read || !now->read_only);
    if (const AccessRules* rules = goes_on ? rules_of(table, *entry) : nullptr)
      any_of.push_back(*rules);
  }
  if (names.empty()) any_of.push_back(found->spec.access);
  if (any_of.empty()) return {};
  const auto of_search = was_found ? std::optional(found->spec.access) : std::nullopt;
  return [any_of, of_search, needed](const Peer& peer) {
    const auto admits = [&](const AccessRules& rules) { return rules.right_of(peer) >= needed; };
    return std::ranges::any_of(any_of, admits) && (!of_search || admits(*of_search));
  };
}

}  // namespace farblk
