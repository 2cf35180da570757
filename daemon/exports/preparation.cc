#include "daemon/exports/preparation.h"

#include "daemon/exports/search_path.h"

namespace farblk {

Preparation::Preparation(EventLoop& control, ExportOpener& opener, const ExportTable& table,
                         const NameLocks& locks, const std::vector<ExportDefinition>& wanted,
                         const std::optional<ExportSpec>& search_path, Duration patience,
                         Prepared done)
    : opener_(opener),
      table_(table),
      locks_(locks),
      wanted_(in_opening_order(wanted)),
      patience_(patience),
      contents_{.search_path = search_path},
      done_(std::move(done)),
      checker_(control, 1) {
  checker_.offload(
      [search_path] {
        if (search_path) check_search_path(*search_path);
      },
      [this](const Error* error) { error != nullptr ? finish(error) : open_next(); });
}

std::optional<Error> Preparation::clash_with_commands(const ExportDefinition& definition) const {
  const std::string& name = definition.spec.name;
  if (locks_.is_locked(name))
    return defined_twice(name, definition.place, "a command that is still at work");
  const ExportEntry* other = table_.named(name);
  if (other == nullptr || other->origin != ExportOrigin::store) return std::nullopt;
  return defined_twice(name, definition.place, other->place);
}

void Preparation::open_next() {
  while (next_ < wanted_.size()) {
    const ExportDefinition& definition = wanted_[next_++];
    const ExportSpec& spec = definition.spec;
    if (const auto clash = clash_with_commands(definition)) return finish(&*clash);
    // A disk that was unavailable before is not this reload's fault, and must not fail it.
    if (const ExportEntry* earlier = table_.named(spec.name);
        earlier != nullptr && (earlier->exported ? earlier->spec.is_opened_like(spec)
                                                 : earlier->spec.target == spec.target)) {
      contents_.named.emplace(spec.name,
                              ExportEntry{definition, earlier->exported, earlier->obstacle});
      continue;
    }
    const auto opened = [this, &definition](std::shared_ptr<const Export> exported,
                                            const Error* error) {
      if (error != nullptr) {
        const Error with_name = of_export(definition.spec.name, *error);
        return finish(&with_name);
      }
      contents_.named.emplace(definition.spec.name, ExportEntry{definition, std::move(exported)});
      open_next();
    };
    return opener_.open(definition, patience_, lifeline_.guard(opened));
  }
  for (const ExportDefinition& definition : wanted_) {  // A command may have come meanwhile.
    if (const auto clash = clash_with_commands(definition)) return finish(&*clash);
  }
  finish(nullptr);
}

void Preparation::finish(const Error* error) {
  std::exchange(done_, {})(std::move(contents_), error);
}

}  // namespace farblk
