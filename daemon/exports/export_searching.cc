// The part of ExportTable that finds and opens the disks under the search path.
#include <algorithm>

#include "core/log.h"
#include "daemon/exports/export_table.h"
#include "daemon/exports/read_only_twin.h"
#include "daemon/exports/search_path.h"
#include "storage/choice.h"

namespace farblk {
namespace {

// Whether trying again may help, as with the lock of a daemon that was just killed.
bool may_pass(const Error& error) {
  const int code = error.code();
  return code == EBUSY || code == EMFILE || code == ENFILE || code == ENOMEM || code == ESHUTDOWN;
}

bool leads_to(const std::string& target, const Source& source) try {
  return find_source(target)->key() == source.key();
} catch (const Error&) {
  return false;
}

}  // namespace

void ExportTable::search(const std::string& name, const Peer& peer, const std::string& session_name,
                         Found found) {
  const auto& search_path = contents_.search_path;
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
  std::vector<std::string> targets;
  for (const auto& [other, entry] : contents_.named) {
    if (entry.offer || is_address(entry.spec.target)) continue;
    keys.push_back(entry.disk_key);
    if (!entry.is_being_opened) targets.push_back(entry.spec.target);
  }
  for (const auto& [other, new_file] : reserved_) targets.push_back(new_file);
  const auto search =
      searches_.insert(searches_.end(), {*search_path, *search_path, peer, std::move(found)});
  search->spec.name = place->export_name();
  for_searches_.fetch(
      [place = *place, keys, targets] {
        auto source = place.find();
        const auto is_it = [&](const std::string& target) { return leads_to(target, *source); };
        if (std::ranges::count(keys, source->key()) == 0 && std::ranges::none_of(targets, is_it))
          return source;
        throw Error(ENOENT, "cannot open " + printable(source->location()),
                    "it belongs to an export that is unavailable");
      },
      [this, search](std::shared_ptr<Source> source, const Error* error) {
        if (error != nullptr) return finish_search(search, nullptr, error);
        search->spec.target = source->location();
        search->source = std::move(source);
        if (!answer_if_named(search)) open_found(search);
      });
}

// A disk that has a name is served by the rules of that name, which a search must not get round.
bool ExportTable::answer_if_named(SearchRef search) {
  const Volume* known = volumes_.find(*search->source);
  if (known == nullptr || named_entry_for(known) == nullptr) return false;
  const ExportEntry* entry = named_entry_for(known, &search->peer);
  finish_search(search, entry != nullptr ? offer_to(*entry, search->peer) : nullptr);
  return true;
}

void ExportTable::open_found(SearchRef search) {
  const auto opened = [this, search](std::shared_ptr<Volume> volume, const Error* error) {
    if (error == nullptr) return add_found(search, std::move(volume));
    const bool may_only_read = error->code() == EACCES || error->code() == EROFS;
    if (!may_only_read || search->spec.read_only) return finish_search(search, nullptr, error);
    search->spec.read_only = true;
    open_found(search);
  };
  volumes_.open(search->source, search->spec, {}, Duration::zero(), opened);
}

// A reload may have come while the disk was being opened, so the settings are looked at again.
void ExportTable::add_found(SearchRef search, std::shared_ptr<Volume> volume) {
  if (answer_if_named(search)) return;
  if (!contents_.search_path || !search->search_path.is_opened_like(*contents_.search_path)) {
    const Error changed(EBUSY, "cannot open " + printable(search->spec.target),
                        "the search path has just changed");
    return finish_search(search, nullptr, &changed);
  }
  const ExportSpec& spec = search->spec;
  auto entry = std::ranges::find_if(found_, [&](const ExportEntry& known) {
    return known.offer->volume == volume && known.spec.read_only == spec.read_only;
  });
  if (entry == found_.end()) {
    const std::lock_guard lock(mutex_);
    entry = found_.insert(
        entry, {{.spec = spec, .origin = ExportOrigin::search_path, .place = "the search path"},
                make_offer(spec, std::move(volume), nullptr)});
    entry->spec.access = contents_.search_path->access;
  }
  finish_search(search, offer_to(*entry, search->peer));
}

void ExportTable::finish_search(SearchRef search, std::shared_ptr<const Export> offer,
                                const Error* error) {
  if (error != nullptr) log::warning("cannot serve {}: {}", search->peer.address, error->what());
  const Found found = std::move(search->found);
  searches_.erase(search);
  found(std::move(offer), error != nullptr && may_pass(*error) ? error : nullptr);
}

void ExportTable::forget_unused() {
  const std::lock_guard lock(mutex_);
  // A claim's grace period runs only while its volume is open.
  std::erase_if(found_, [](const ExportEntry& entry) {
    return entry.offer.use_count() == 1 && entry.offer->volume->claims().holders().empty();
  });
}

}  // namespace farblk
