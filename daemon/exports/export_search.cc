#include "daemon/exports/export_search.h"

#include <algorithm>

#include "core/log.h"
#include "daemon/exports/access.h"
#include "daemon/exports/search_path.h"

namespace farblk {
namespace {

constexpr std::size_t kMostSearchers = 64;

// Whether trying again may help, as with the lock of a daemon that was just killed.
bool may_pass(const Error& error) {
  const int code = error.code();
  return code == EBUSY || code == EMFILE || code == ENFILE || code == ENOMEM || code == ESHUTDOWN;
}

bool leads_to(Storages& storages, const std::string& target, const Source& source) try {
  return storages.find(target)->key() == source.key();
} catch (const Error&) {
  return false;
}

}  // namespace

ExportSearch::ExportSearch(EventLoop& control, Storages& storages, const VolumeSet& volumes,
                           ExportOpener& opener, ExportTable& table, const NameLocks& locks)
    : storages_(storages),
      volumes_(volumes),
      opener_(opener),
      table_(table),
      locks_(locks),
      searchers_(control, kMostSearchers) {}

void ExportSearch::find(const std::string& name, const Peer& peer, const std::string& session_name,
                        Found found) {
  const auto& search_path = table_.search_path();
  if (!search_path) return found(nullptr, nullptr);
  if (search_path->access.right_of(peer) == Right::none) {
    log::warning("the search path: no allow rule admits {}; allow={} would", describe_peer(peer),
                 rule_for(peer));
    return found(nullptr, nullptr);
  }
  const auto place = SearchedPlace::of(*search_path, name, session_name);
  if (!place) return found(nullptr, nullptr);

  // Disks that have a name, but no volume by which answer_if_named() could know them. The path of
  // one that is being opened is left alone, since it may hang.
  std::vector<std::string> keys;
  std::vector<std::string> targets = locks_.new_files();
  for (const auto& [other, entry] : table_.named()) {
    if (entry.exported || is_address(entry.spec.target)) continue;
    keys.push_back(entry.disk_key);
    if (!entry.is_being_opened) targets.push_back(entry.spec.target);
  }
  const ExportDefinition definition{
      .spec = *search_path, .origin = ExportOrigin::search_path, .place = "the search path"};
  const auto search =
      searches_.insert(searches_.end(), {*search_path, definition, peer, std::move(found)});
  search->definition.spec.name = place->export_name();
  searchers_.fetch(
      [&storages = storages_, place = *place, keys, targets] {
        auto source = place.find();
        const auto is_it = [&](const std::string& one) { return leads_to(storages, one, *source); };
        if (std::ranges::count(keys, source->key()) == 0 && std::ranges::none_of(targets, is_it))
          return source;
        throw Error(ENOENT, "cannot open " + printable(source->location()),
                    "it belongs to an export that is unavailable");
      },
      [this, search](std::shared_ptr<Source> source, const Error* error) {
        if (error != nullptr) return finish(search, nullptr, error);
        search->definition.spec.target = source->location();
        search->source = std::move(source);
        if (!answer_if_named(search)) open(search);
      });
}

// A disk that has a name is served by the rules of that name, which a search must not get round.
bool ExportSearch::answer_if_named(SearchRef search) {
  const auto names = table_.named_for(volumes_.find(*search->source));
  if (names.empty()) return false;
  finish(search, std::ranges::max(names, {}, [&](const ExportEntry* entry) {
           return right_to(table_, *entry, {&search->peer, 1});
         }));
  return true;
}

void ExportSearch::open(SearchRef search) {
  opener_.open(search->source, search->definition, Duration::zero(),
               [this, search](std::shared_ptr<const Export> exported, const Error* error) {
                 if (error == nullptr) return add(search, std::move(exported));
                 const bool may_only_read = error->code() == EACCES || error->code() == EROFS;
                 if (!may_only_read || std::exchange(search->definition.spec.read_only, true))
                   return finish(search, nullptr, error);
                 open(search);
               });
}

// A reload may have come while the disk was being opened, so the settings are looked at again.
void ExportSearch::add(SearchRef search, std::shared_ptr<const Export> exported) {
  if (answer_if_named(search)) return;
  ExportSpec& spec = search->definition.spec;
  const auto& search_path = table_.search_path();
  if (!search_path || !search->search_path.is_opened_like(*search_path)) {
    const Error changed(EBUSY, "cannot open " + printable(spec.target),
                        "the search path has just changed");
    return finish(search, nullptr, &changed);
  }
  for (const ExportEntry& known : table_.found()) {
    if (known.exported->volume == exported->volume && known.spec.read_only == spec.read_only)
      return finish(search, &known);
  }
  spec.take_live_options(*search_path);
  exported->apply_live_options(spec);
  finish(search, &table_.add_found({search->definition, std::move(exported)}));
}

void ExportSearch::finish(SearchRef search, const ExportEntry* entry, const Error* error) {
  if (error != nullptr) log::warning("cannot serve {}: {}", search->peer.address, error->what());
  const Found found = std::move(search->found);
  searches_.erase(search);
  found(entry, error != nullptr && may_pass(*error) ? error : nullptr);
}

void ExportSearch::stop(const Error& why) {
  searchers_.cancel();
  while (!searches_.empty()) finish(searches_.begin(), nullptr, &why);
}

}  // namespace farblk
