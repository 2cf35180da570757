// The part of ExportTable that holds the named exports.
#include "daemon/exports/export_table.h"

#include <algorithm>

#include "core/log.h"
#include "daemon/exports/read_only_twin.h"
#include "storage/choice.h"

namespace farblk {
namespace {

// Each export uses at most one at a time, so this many would have to hang before others wait.
constexpr std::size_t kMostFinders = 1024;
constexpr std::size_t kMostSearchers = 64;
constexpr std::chrono::seconds kLongestWaitForOpening{35};  // A start waits 30 s for a lock.

// Whether those who opened `old` may stay now that `current` has taken its place.
bool continues(const Export& current, const Export& old) {
  return current.volume == old.volume && current.shared == old.shared && current.sync == old.sync &&
         (old.read_only || !current.read_only);
}

Error daemon_is_stopping() {
  return {ESHUTDOWN, "cannot open an export", "the daemon is stopping"};
}

std::optional<Error> refusal_of_another_disk(const ExportDefinition& definition, Volume& volume) {
  const std::string& earlier = definition.past.disk_id;
  const ManagedStorage& storage = VolumeSet::storage_of(volume);
  if (earlier.empty() || earlier == storage.id() ||
      storage.may_replace(earlier, definition.spec.target)) {
    return std::nullopt;
  }
  return Error(
      EXDEV, "cannot open " + printable(definition.spec.target),
      fmt::format("it is now the disk '{}', and the export was made for '{}'",
                  printable(storage.id()), printable(earlier)),
      fmt::format(
          "add the export anew with a name from /dev/disk/by-id or with id=; if this disk is "
          "the right one, run 'farblk set exports/{}/accept_disk 1'",
          printable(definition.spec.name)));
}

void apply_live_options(const ExportSpec& spec, const Export& offer) {
  offer.throttle->set(spec.limits);
  *offer.no_trim = spec.no_trim;
  *offer.waits_for_room = spec.waits_for_room;
}

}  // namespace

ExportTable::ExportTable(EventLoop& control, VolumeSet& volumes, Duration slow_request,
                         Duration outage_limit)
    : control_(control),
      volumes_(volumes),
      slow_request_(slow_request),
      outage_limit_(outage_limit),
      for_operator_(control, kMostFinders),
      for_searches_(control, kMostSearchers) {}

std::shared_ptr<const Export> ExportTable::make_offer(const ExportSpec& spec,
                                                      std::shared_ptr<Volume> volume,
                                                      const Export* predecessor) const {
  const auto offer = std::make_shared<Export>(predecessor != nullptr ? *predecessor : Export());
  offer->name = spec.name;
  offer->read_only = spec.read_only || volume->storage().geometry().read_only;
  offer->shared = spec.shared;
  offer->sync = spec.sync;
  offer->volume = std::move(volume);
  offer->slow_request = slow_request_;
  offer->outage_limit = outage_limit_;
  if (predecessor == nullptr) apply_live_options(spec, *offer);
  return offer;
}

std::optional<Error> ExportTable::refusal_to_open(const ExportSpec& spec,
                                                  const std::string& path) const {
  if (spec.read_only || path.find('@') == std::string::npos) return std::nullopt;
  for (const auto& [name, entry] : contents_.named) {
    if (!entry.snapshot || entry.spec.target != path) continue;
    return Error(EROFS, "its file is the snapshot " + printable(name), "that must not change",
                 "make a writable clone with 'farblk export add --from'");
  }
  return std::nullopt;
}

void ExportTable::open(const ExportDefinition& definition, Duration patience, const Opened& done) {
  const auto opened = [=, this](std::shared_ptr<Volume> volume, const Error* error) {
    if (error != nullptr) return done({definition}, error);
    // Once more, since the target may be a link.
    const auto file = VolumeSet::storage_of(*volume).image_file();
    if (const auto refusal = refusal_to_open(definition.spec, file ? file->path : ""))
      return done({definition}, &*refusal);
    if (const auto refusal = refusal_of_another_disk(definition, *volume))
      return done({definition}, &*refusal);
    const ExportEntry* earlier = named(definition.spec.name);
    const Export* predecessor = earlier != nullptr ? earlier->offer.get() : nullptr;
    done({definition, make_offer(definition.spec, std::move(volume), predecessor)}, nullptr);
  };
  const auto found = [=, this](const std::shared_ptr<Source>& source, const Error* error) {
    if (error != nullptr) return opened(nullptr, error);
    if (const auto refusal = refusal_to_open(definition.spec, definition.spec.target))
      return opened(nullptr, &*refusal);
    const auto entry = contents_.named.find(definition.spec.name);
    if (entry != contents_.named.end()) entry->second.disk_key = source->key();
    volumes_.open(source, definition.spec, definition.past, patience, opened);
  };
  for_operator_.fetch([target = definition.spec.target] { return find_source(target); }, found);
}

// The disk may have become available while the entry was being made, and must then stay so.
void ExportTable::complete(ExportEntry& entry) const {
  const ExportEntry* current = named(entry.spec.name);
  if (!entry.offer && current != nullptr && current->spec.is_opened_like(entry.spec)) {
    entry.offer = current->offer;
    entry.disk_key = current->disk_key;
  }
  if (!entry.offer) return;
  entry.obstacle.clear();
  apply_live_options(entry.spec, *entry.offer);
}

void ExportTable::install(Contents contents) {
  for (auto& [name, entry] : contents.named) complete(entry);
  for (const auto& [name, entry] : contents_.named) {
    if (entry.origin != ExportOrigin::settings) contents.named.emplace(name, entry);
  }
  std::unique_lock lock(mutex_);
  std::swap(contents_, contents);
  const auto& search_path = contents_.search_path;
  if (search_path && contents.search_path && search_path->is_opened_like(*contents.search_path)) {
    for (ExportEntry& entry : found_) {
      entry.spec.access = search_path->access;
      entry.spec.limits = search_path->limits;
      entry.spec.no_trim = search_path->no_trim;
      entry.spec.waits_for_room = search_path->waits_for_room;
      apply_live_options(entry.spec, *entry.offer);
    }
  } else {
    found_.clear();
  }
}

void ExportTable::put(ExportEntry entry) {
  complete(entry);
  const std::lock_guard lock(mutex_);
  const std::string name = entry.spec.name;
  contents_.named.insert_or_assign(name, std::move(entry));
}

void ExportTable::erase(const std::string& name) {
  const std::lock_guard lock(mutex_);
  contents_.named.erase(name);
}

std::shared_ptr<void> ExportTable::reserve(const std::string& name, std::string new_file) {
  const auto [place, is_free] = reserved_.emplace(name, std::move(new_file));
  if (!is_free) {
    throw Error(EBUSY, "cannot change " + printable(name), "another command is at work on it",
                "try again when that has ended");
  }
  return {this, [reserved = place](ExportTable* table) { table->reserved_.erase(reserved); }};
}

bool ExportTable::has_reserved_name_starting(const std::string& prefix) const {
  const auto next = reserved_.lower_bound(prefix);
  return next != reserved_.end() && next->first.starts_with(prefix);
}

void ExportTable::withdraw_all() {
  for_operator_.cancel();
  for_searches_.cancel();
  preparation_.reset();
  {
    const std::lock_guard lock(mutex_);
    is_withdrawn_ = true;
    contents_ = {};
    found_.clear();
  }
  const Error stopping = daemon_is_stopping();
  while (!searches_.empty()) finish_search(searches_.begin(), nullptr, &stopping);
  for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.found(nullptr, &stopping);
}

const ExportEntry* ExportTable::named(const std::string& name) const {
  const auto found = contents_.named.find(name);
  return found != contents_.named.end() ? &found->second : nullptr;
}

std::vector<ExportEntry> ExportTable::entries() const {
  std::vector<ExportEntry> all;
  all.reserve(size());
  for (const auto& [name, entry] : contents_.named) all.push_back(entry);
  all.insert(all.end(), found_.begin(), found_.end());
  return all;
}

void ExportTable::warn_of_mixed_sharing() const {
  std::map<const Volume*, const Export*> first_writable;
  for (const auto& [name, entry] : contents_.named) {
    if (!entry.offer || entry.offer->read_only) continue;
    const Export& offer = *entry.offer;
    const Export& first = *first_writable.emplace(offer.volume.get(), &offer).first->second;
    if (first.shared == offer.shared) continue;
    log::warning(
        "the exports {} and {} are one disk, but only one is 'shared', so a writer on either keeps "
        "those on the other out",
        first.name, name);
  }
}

// Access.

const AccessRules* ExportTable::rules_of(const ExportDefinition& definition) const {
  if (definition.spec.target.empty()) return nullptr;
  if (!definition.snapshot) return &definition.spec.access;
  const ExportEntry* origin = named(definition.snapshot->export_name);
  return origin != nullptr && is_origin_of(*origin, *definition.snapshot) ? &origin->spec.access
                                                                          : nullptr;
}

Right ExportTable::right_to(const ExportEntry& entry, const Peer& peer) const {
  const AccessRules* rules = rules_of(entry);
  return rules != nullptr ? rules->right_of(peer) : Right::none;
}

std::shared_ptr<const Export> ExportTable::offer_to(const ExportEntry& entry,
                                                    const Peer& peer) const {
  return limited_to(right_to(entry, peer), entry.offer);
}

std::string ExportTable::only_name_for(const Peer& peer) const {
  std::string only;
  for (const auto& [name, entry] : contents_.named) {
    if (entry.snapshot || !is_for(entry, peer)) continue;
    if (!std::exchange(only, name).empty()) return "";
  }
  return only;
}

void ExportTable::find(const std::string& name, const Peer& peer, const std::string& session_name,
                       Found found) {
  if (is_withdrawn_) {
    const Error stopping = daemon_is_stopping();
    return found(nullptr, &stopping);
  }
  if (named(name) == nullptr) return search(name, peer, session_name, std::move(found));
  find_named({name, peer, std::move(found), control_.now() + kLongestWaitForOpening});
}

void ExportTable::find_named(Waiter waiter) {
  const ExportEntry* entry = named(waiter.name);
  const Peer& peer = waiter.peer;
  if (entry == nullptr) return waiter.found(nullptr, nullptr);
  if (!is_for(*entry, peer)) {
    if (rules_of(*entry) == nullptr) {
      log::warning("export {}: refused {}, since it is orphaned or its record is damaged",
                   waiter.name, describe_peer(peer));
    } else {
      log::warning("export {}: no allow rule admits {}; allow={} would", waiter.name,
                   describe_peer(peer), rule_for(peer));
    }
    return waiter.found(nullptr, nullptr);
  }
  // A mapping's open is judged later, since it may be the very one that replays.
  const bool awaits_replay =
      entry->offer && !peer.is_farblk && entry->offer->volume->claims().awaits_replay();
  if (entry->offer && !awaits_replay) return waiter.found(offer_to(*entry, peer), nullptr);
  // A mapping asks again by itself. Linux's client and NBD clients take a refusal as final.
  if (!peer.is_farblk && (entry->is_being_opened || awaits_replay) && control_.now() < waiter.until)
    return waiters_.push_back(std::move(waiter));
  const Error unavailable(ENOMEDIUM, "cannot open an export",
                          awaits_replay ? kAwaitsReplay : "its disk is unavailable");
  waiter.found(nullptr, &unavailable);
}

void ExportTable::serve_waiters() {
  for (Waiter& waiter : std::exchange(waiters_, {})) find_named(std::move(waiter));
}

const ExportEntry* ExportTable::named_entry_for(const Volume* volume, const Peer* peer) const {
  const ExportEntry* for_reading = nullptr;
  for (const auto& [name, entry] : contents_.named) {
    if (!entry.offer || entry.offer->volume.get() != volume) continue;
    const Right right = peer != nullptr ? right_to(entry, *peer) : Right::write;
    if (right == Right::write) return &entry;
    if (right == Right::read && for_reading == nullptr) for_reading = &entry;
  }
  return for_reading;
}

std::vector<std::shared_ptr<const Export>> ExportTable::list(const Peer& peer) {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<const Export>> offers;
  for (const auto& [name, entry] : contents_.named) {
    if (auto offer = offer_to(entry, peer)) offers.push_back(std::move(offer));
  }
  return offers;
}

bool ExportTable::allows(const Export& offer, const Peer& peer) {
  const std::lock_guard lock(mutex_);
  // Whoever is opening an export as the daemon stops must not take it for gone.
  if (is_withdrawn_) return true;
  const Right needed = offer.read_only ? Right::read : Right::write;
  const auto goes_on_as = [&](const ExportEntry* entry) {
    return entry != nullptr && entry->offer && continues(*entry->offer, offer) &&
           right_to(*entry, peer) >= needed;
  };
  const bool was_found = std::ranges::any_of(
      found_, [&](const ExportEntry& entry) { return is_same_or_twin(*entry.offer, offer); });
  if (!was_found) return goes_on_as(named(offer.name));
  if (!contents_.search_path || contents_.search_path->access.right_of(peer) < needed) return false;
  return named_entry_for(offer.volume.get()) == nullptr ||
         goes_on_as(named_entry_for(offer.volume.get(), &peer));
}

}  // namespace farblk
