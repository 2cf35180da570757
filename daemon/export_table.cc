#include "daemon/export_table.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"

namespace farblk {
namespace {

std::shared_ptr<const Export> make_offer(const ExportSpec& spec, std::shared_ptr<Volume> volume,
                                         std::shared_ptr<DiskMeter> meter = nullptr) {
  const bool read_only = spec.read_only || volume->storage().geometry().read_only;
  if (!meter) meter = std::make_shared<DiskMeter>();
  return std::make_shared<Export>(
      Export{spec.name, read_only, spec.shared, std::move(volume), std::move(meter)});
}

// Whether those who opened `old` may stay now that `current` has taken its place.
bool continues(const Export& current, const Export& old) {
  return current.volume == old.volume && current.shared == old.shared &&
         (old.read_only || !current.read_only);
}

bool same_but_for_rules(ExportSpec first, const ExportSpec& second) {
  first.allow = second.allow;
  return first == second;
}

void warn_of_mixed_sharing(const ExportTable::Contents& contents) {
  std::map<const Volume*, const Export*> first_writable;
  for (const auto& [name, entry] : contents.named) {
    const Export& offer = *entry.offer;
    if (offer.read_only) continue;
    const Export& first = *first_writable.emplace(offer.volume.get(), &offer).first->second;
    if (first.shared == offer.shared) continue;
    log::warning(
        "the exports {} and {} are one disk, but only one is 'shared', so a writer on either keeps "
        "those on the other out",
        first.name, name);
  }
}

struct SearchFolder {
  std::string base;
  std::string of_session;  // Within `base`. Empty if all sessions share one folder.
};

SearchFolder split_search_path(const std::string& path) {
  const std::size_t mark = path.find(kSessionNameMark);
  if (mark == std::string::npos) return {path, ""};
  const std::size_t slash = path.rfind('/', mark);
  if (slash == std::string::npos) return {".", path};
  return {path.substr(0, slash + 1), path.substr(slash + 1)};
}

// Such as the lock of a daemon that was just killed.
bool may_pass(const Error& error) {
  const int code = error.code();
  return code == EBUSY || code == EMFILE || code == ENFILE || code == ENOMEM;
}

bool is_one_path_component(std::string_view name) {
  return !name.empty() && name != "." && name != ".." && name.find('/') == std::string_view::npos;
}

void check_search_path(const ExportSpec& search_path) {
  Target::check_can_search();
  const std::string base = split_search_path(search_path.target).base;
  if (access((base + "/").c_str(), X_OK) != 0) {
    throw Error(errno, "cannot use the search path " + printable(base));
  }
}

}  // namespace

ExportTable::Entry ExportTable::open_entry(const ExportSpec& spec, Origin origin,
                                           Duration patience) {
  const auto earlier = contents_.named.find(spec.name);
  const bool is_known = earlier != contents_.named.end();
  if (is_known && same_but_for_rules(earlier->second.spec, spec)) {
    return {spec, earlier->second.offer, origin};
  }
  try {
    auto meter = is_known ? earlier->second.offer->meter : nullptr;
    return {spec, make_offer(spec, volumes_.open(spec, patience), std::move(meter)), origin};
  } catch (const Error& error) {
    throw Error(error.code(), "export " + printable(spec.name), error.what());
  }
}

ExportTable::Contents ExportTable::prepare(const std::vector<ExportSpec>& specs,
                                           const std::optional<ExportSpec>& search_path,
                                           Duration patience) {
  if (search_path) check_search_path(*search_path);
  Contents contents{.search_path = search_path};
  // Writable ones first, so that a disk that is also exported read-only is locked before it is
  // read.
  for (const bool read_only : {false, true}) {
    for (const ExportSpec& spec : specs) {
      if (spec.read_only != read_only) continue;
      contents.named.emplace(spec.name, open_entry(spec, Origin::settings, patience));
    }
  }
  for (const auto& [name, entry] : contents_.named) {
    if (entry.origin == Origin::control_socket) contents.named.emplace(name, entry);
  }
  warn_of_mixed_sharing(contents);
  return contents;
}

void ExportTable::install(Contents contents) {
  const std::lock_guard lock(mutex_);
  if (!contents.search_path || !contents_.search_path ||
      !same_but_for_rules(*contents.search_path, *contents_.search_path)) {
    found_.clear();
  }
  contents_ = std::move(contents);
}

void ExportTable::add(const ExportSpec& spec) {
  if (contents_.named.contains(spec.name)) {
    throw Error(EEXIST, "cannot add the export " + printable(spec.name), "another has that name");
  }
  Entry entry = open_entry(spec, Origin::control_socket, kLivePatience);
  const std::lock_guard lock(mutex_);
  contents_.named.emplace(spec.name, std::move(entry));
  warn_of_mixed_sharing(contents_);
}

void ExportTable::remove(const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (contents_.named.erase(name) == 0) {
    throw Error(ENOENT, "cannot remove the export " + printable(name), "there is none");
  }
}

void ExportTable::forget_unused() {
  const std::lock_guard lock(mutex_);
  // A claim's grace period runs only while its volume is open.
  std::erase_if(found_, [](const Entry& entry) {
    return entry.offer.use_count() == 1 && entry.offer->volume->claims().holders().empty();
  });
}

std::vector<ExportTable::Entry> ExportTable::entries() const {
  std::vector<Entry> all;
  all.reserve(contents_.named.size() + found_.size());
  for (const auto& [name, entry] : contents_.named) all.push_back(entry);
  all.insert(all.end(), found_.begin(), found_.end());
  return all;
}

bool ExportTable::has_unrestricted_export() const {
  return (contents_.search_path && contents_.search_path->allow.empty()) ||
         std::ranges::any_of(contents_.named,
                             [](const auto& named) { return named.second.spec.allow.empty(); });
}

std::shared_ptr<const Export> ExportTable::find(const std::string& name, const Peer& peer,
                                                const std::string& session_name) {
  if (const auto named = contents_.named.find(name); named != contents_.named.end()) {
    if (admits(named->second.spec.allow, peer)) return named->second.offer;
    log::warning("export {}: no allow rule admits {} {}", name, peer.address, peer.identity);
    return nullptr;
  }
  try {
    return search(name, peer, session_name);
  } catch (const Error& error) {
    log::warning("cannot serve {}: {}", peer.address, error.what());
    if (may_pass(error)) throw;
    return nullptr;
  }
}

std::shared_ptr<const Export> ExportTable::search(const std::string& name, const Peer& peer,
                                                  const std::string& session_name) {
  if (!contents_.search_path || !admits(contents_.search_path->allow, peer)) return nullptr;
  // Linux's client is used to naming a device by its absolute path.
  const std::string relative = name.substr(std::min(name.find_first_not_of('/'), name.size()));
  if (relative.empty() || (relative + session_name).find('\0') != std::string::npos) return nullptr;
  auto [base, of_session] = split_search_path(contents_.search_path->target);
  if (!of_session.empty()) {
    if (!is_one_path_component(session_name)) return nullptr;
    of_session.replace(of_session.find(kSessionNameMark), kSessionNameMark.size(), session_name);
  }
  const Target target = Target::beneath(base, of_session, relative);

  // A disk that has a name is served by the rules of that name, which a search must not get round.
  if (const Volume* known = volumes_.find(target); named_entry_for(known) != nullptr) {
    const Entry* named = named_entry_for(known, &peer);
    return named != nullptr ? named->offer : nullptr;
  }
  ExportSpec spec = *contents_.search_path;
  spec.name = of_session.empty() ? relative : of_session + "/" + relative;
  spec.target = target.path();
  auto volume = open_found(target, spec);
  for (const Entry& entry : found_) {
    if (entry.offer->volume == volume && entry.spec.read_only == spec.read_only) return entry.offer;
  }
  const std::lock_guard lock(mutex_);
  return found_.emplace_back(Entry{spec, make_offer(spec, std::move(volume)), Origin::search_path})
      .offer;
}

std::shared_ptr<Volume> ExportTable::open_found(const Target& target, ExportSpec& spec) {
  try {
    return volumes_.open(target.copy(), spec, Duration::zero());
  } catch (const Error& error) {
    if (spec.read_only || (error.code() != EACCES && error.code() != EROFS)) throw;
  }
  spec.read_only = true;
  return volumes_.open(target.copy(), spec, Duration::zero());
}

const ExportTable::Entry* ExportTable::named_entry_for(const Volume* volume,
                                                       const Peer* peer) const {
  for (const auto& [name, entry] : contents_.named) {
    if (entry.offer->volume.get() != volume) continue;
    if (peer == nullptr || admits(entry.spec.allow, *peer)) return &entry;
  }
  return nullptr;
}

std::vector<std::shared_ptr<const Export>> ExportTable::list(const Peer& peer) {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<const Export>> offers;
  for (const auto& [name, entry] : contents_.named) {
    if (admits(entry.spec.allow, peer)) offers.push_back(entry.offer);
  }
  return offers;
}

bool ExportTable::allows(const Export& offer, const Peer& peer) {
  const std::lock_guard lock(mutex_);
  const bool was_found =
      std::ranges::any_of(found_, [&](const Entry& entry) { return entry.offer.get() == &offer; });
  if (!was_found) {
    const auto named = contents_.named.find(offer.name);
    return named != contents_.named.end() && continues(*named->second.offer, offer) &&
           admits(named->second.spec.allow, peer);
  }
  if (!contents_.search_path || !admits(contents_.search_path->allow, peer)) return false;
  if (named_entry_for(offer.volume.get()) == nullptr) return true;
  const Entry* named = named_entry_for(offer.volume.get(), &peer);
  return named != nullptr && continues(*named->offer, offer);
}

}  // namespace farblk
