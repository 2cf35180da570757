// The part of ExportTable that opens a whole set of exports, for a reload or a check: all or none.
#include <algorithm>

#include "daemon/exports/export_table.h"
#include "daemon/exports/search_path.h"

namespace farblk {

struct ExportTable::Preparation {
  std::vector<ExportDefinition> wanted;
  std::size_t next = 0;
  Duration patience{};
  Contents contents;
  Prepared done;
};

std::vector<ExportDefinition> in_opening_order(const std::vector<ExportDefinition>& definitions) {
  std::vector<ExportDefinition> ordered;
  for (const bool read_only : {false, true}) {
    std::ranges::copy_if(
        definitions, std::back_inserter(ordered),
        [&](const ExportDefinition& one) { return one.spec.read_only == read_only; });
  }
  return ordered;
}

void ExportTable::prepare(const std::vector<ExportDefinition>& wanted,
                          const std::optional<ExportSpec>& search_path, Duration patience,
                          Prepared done) {
  preparation_ = std::make_shared<Preparation>(Preparation{.wanted = in_opening_order(wanted),
                                                           .patience = patience,
                                                           .contents = {.search_path = search_path},
                                                           .done = std::move(done)});
  for_operator_.offload(
      [search_path] {
        if (search_path) check_search_path(*search_path);
      },
      [this, current = std::weak_ptr(preparation_)](const Error* error) {
        if (!current.expired()) error != nullptr ? finish_preparing(error) : prepare_next();
      });
}

std::optional<Error> ExportTable::clash_with_commands(const ExportDefinition& definition) const {
  const std::string& name = definition.spec.name;
  if (reserved_.contains(name))
    return defined_twice(name, definition.place, "a command that is still at work");
  const ExportEntry* other = named(name);
  if (other == nullptr || other->origin != ExportOrigin::store) return std::nullopt;
  return defined_twice(name, definition.place, other->place);
}

void ExportTable::prepare_next() {
  Preparation& work = *preparation_;
  while (work.next < work.wanted.size()) {
    const ExportDefinition& definition = work.wanted[work.next++];
    const ExportSpec& spec = definition.spec;
    if (const auto clash = clash_with_commands(definition)) return finish_preparing(&*clash);
    // A disk that was unavailable before is not this reload's fault, and must not fail it.
    if (const ExportEntry* earlier = named(spec.name);
        earlier != nullptr && (earlier->offer ? earlier->spec.is_opened_like(spec)
                                              : earlier->spec.target == spec.target)) {
      work.contents.named.emplace(spec.name,
                                  ExportEntry{definition, earlier->offer, earlier->obstacle});
      continue;
    }
    return open(definition, work.patience,
                [this, current = std::weak_ptr(preparation_)](const ExportEntry& entry,
                                                              const Error* error) {
                  if (current.expired()) return;
                  if (error != nullptr) {
                    const Error with_name = of_export(entry.spec.name, *error);
                    return finish_preparing(&with_name);
                  }
                  preparation_->contents.named.emplace(entry.spec.name, entry);
                  prepare_next();
                });
  }
  for (const ExportDefinition& definition : work.wanted) {  // A command may have come meanwhile.
    if (const auto clash = clash_with_commands(definition)) return finish_preparing(&*clash);
  }
  finish_preparing(nullptr);
}

void ExportTable::finish_preparing(const Error* error) {
  const auto finished = std::move(preparation_);
  finished->done(std::move(finished->contents), error);
}

}  // namespace farblk
