#include "daemon/export_table.h"

#include <algorithm>

#include "core/log.h"
#include "core/loop/uring_loop.h"
#include "core/text.h"
#include "daemon/search_path.h"
#include "storage/choice.h"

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

// Whether trying again may help, as with the lock of a daemon that was just killed.
bool may_pass(const Error& error) {
  const int code = error.code();
  return code == EBUSY || code == EMFILE || code == ENFILE || code == ENOMEM || code == ESHUTDOWN;
}

Error daemon_is_stopping() {
  return {ESHUTDOWN, "cannot open an export", "the daemon is stopping"};
}

constexpr std::size_t kMostFinders = 64;

}  // namespace

struct ExportTable::Preparation {
  std::vector<ExportSpec> specs;
  std::size_t next = 0;
  Duration patience{};
  Contents contents;
  Prepared done;
};

ExportTable::ExportTable(EventLoop& control, VolumeSet& volumes)
    : control_(control),
      volumes_(volumes),
      for_operator_(control, kMostFinders),
      for_searches_(control, kMostFinders) {}

void ExportTable::open_entry(const ExportSpec& spec, Origin origin, Duration patience,
                             const std::function<void(Entry, const Error*)>& done) {
  const auto earlier = contents_.named.find(spec.name);
  const auto meter = earlier != contents_.named.end() ? earlier->second.offer->meter : nullptr;
  const auto opened = [=](std::shared_ptr<Volume> volume, const Error* error) {
    if (error == nullptr)
      return done({spec, make_offer(spec, std::move(volume), meter), origin}, nullptr);
    const Error named(error->code(), "export " + printable(spec.name), error->what());
    done({}, &named);
  };
  for_operator_.fetch([target = spec.target] { return find_source(target); },
                      [=, this](const std::shared_ptr<Source>& source, const Error* error) {
                        error != nullptr ? opened(nullptr, error)
                                         : volumes_.open(source, spec, patience, opened);
                      });
}

void ExportTable::prepare(const std::vector<ExportSpec>& specs,
                          const std::optional<ExportSpec>& search_path, Duration patience,
                          Prepared done) {
  preparation_ = std::make_shared<Preparation>();
  // Writable ones first, so that a disk that is also exported read-only is locked before it is
  // read.
  for (const bool read_only : {false, true}) {
    std::ranges::copy_if(specs, std::back_inserter(preparation_->specs),
                         [&](const ExportSpec& spec) { return spec.read_only == read_only; });
  }
  preparation_->patience = patience;
  preparation_->contents.search_path = search_path;
  preparation_->done = std::move(done);
  for_operator_.offload(
      [search_path] {
        if (search_path) check_search_path(*search_path);
      },
      [this, current = std::weak_ptr(preparation_)](const Error* error) {
        if (!current.expired()) error != nullptr ? finish_preparing(error) : prepare_next();
      });
}

void ExportTable::prepare_next() {
  Preparation& work = *preparation_;
  while (work.next < work.specs.size()) {
    const ExportSpec& spec = work.specs[work.next++];
    const auto earlier = contents_.named.find(spec.name);
    if (earlier != contents_.named.end() && same_but_for_rules(earlier->second.spec, spec)) {
      work.contents.named.emplace(spec.name, Entry{spec, earlier->second.offer});
      continue;
    }
    return open_entry(
        spec, Origin::settings, work.patience,
        [this, current = std::weak_ptr(preparation_)](const Entry& entry, const Error* error) {
          if (current.expired()) return;
          if (error != nullptr) return finish_preparing(error);
          preparation_->contents.named.emplace(entry.spec.name, entry);
          prepare_next();
        });
  }
  finish_preparing(nullptr);
}

void ExportTable::finish_preparing(const Error* error) {
  const auto finished = std::move(preparation_);
  if (error == nullptr) warn_of_mixed_sharing(finished->contents);
  finished->done(std::move(finished->contents), error);
}

ExportTable::Contents ExportTable::prepare_now(const std::vector<ExportSpec>& specs,
                                               const std::optional<ExportSpec>& search_path,
                                               Duration patience) {
  Contents result;
  std::optional<Error> failure;
  prepare(specs, search_path, patience, [&](Contents contents, const Error* error) {
    result = std::move(contents);
    if (error != nullptr) failure = *error;
  });
  UringLoop::of(control_).run_until([this] { return !preparation_; }, std::chrono::years(100));
  if (failure) throw Error(*failure);
  return result;
}

void ExportTable::install(Contents contents) {
  for (const auto& [name, entry] : contents_.named) {
    if (entry.origin == Origin::control_socket) contents.named.emplace(name, entry);
  }
  const std::lock_guard lock(mutex_);
  if (!contents.search_path || !contents_.search_path ||
      !same_but_for_rules(*contents.search_path, *contents_.search_path)) {
    found_.clear();
  }
  std::swap(contents_, contents);
}

void ExportTable::add(const ExportSpec& spec, const Done& done) {
  const Error taken(EEXIST, "cannot add the export " + printable(spec.name),
                    "another has that name");
  if (contents_.named.contains(spec.name)) return done(&taken);
  open_entry(spec, Origin::control_socket, kLivePatience,
             [=, this](const Entry& entry, const Error* error) {
               if (error != nullptr) return done(error);
               std::unique_lock lock(mutex_);
               const bool is_added = contents_.named.emplace(spec.name, entry).second;
               lock.unlock();
               warn_of_mixed_sharing(contents_);
               done(is_added ? nullptr : &taken);
             });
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

void ExportTable::find(const std::string& name, const Peer& peer, const std::string& session_name,
                       Found found) {
  if (is_withdrawn_) {
    const Error stopping = daemon_is_stopping();
    return found(nullptr, &stopping);
  }
  if (const auto named = contents_.named.find(name); named != contents_.named.end()) {
    if (admits(named->second.spec.allow, peer)) return found(named->second.offer, nullptr);
    log::warning("export {}: no allow rule admits {} {}", name, peer.address, peer.identity);
    return found(nullptr, nullptr);
  }
  const auto& search_path = contents_.search_path;
  if (!search_path || !admits(search_path->allow, peer)) return found(nullptr, nullptr);
  const auto place = SearchedPlace::of(*search_path, name, session_name);
  if (!place) return found(nullptr, nullptr);

  const auto search =
      searches_.insert(searches_.end(), {*search_path, *search_path, peer, std::move(found)});
  search->spec.name = place->export_name();
  for_searches_.fetch([place = *place] { return place.find(); },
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
  const Entry* named = named_entry_for(known, &search->peer);
  finish_search(search, named != nullptr ? named->offer : nullptr);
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
  volumes_.open(search->source, search->spec, Duration::zero(), opened);
}

// A reload may have come while the disk was being opened, so the settings are looked at again.
void ExportTable::add_found(SearchRef search, std::shared_ptr<Volume> volume) {
  if (answer_if_named(search)) return;
  if (!contents_.search_path || !same_but_for_rules(search->search_path, *contents_.search_path)) {
    const Error changed(EBUSY, "cannot open " + printable(search->spec.target),
                        "the search path has just changed");
    return finish_search(search, nullptr, &changed);
  }
  const ExportSpec& spec = search->spec;
  auto entry = std::ranges::find_if(found_, [&](const Entry& known) {
    return known.offer->volume == volume && known.spec.read_only == spec.read_only;
  });
  if (entry == found_.end()) {
    const std::lock_guard lock(mutex_);
    entry = found_.insert(entry, {spec, make_offer(spec, std::move(volume)), Origin::search_path});
  }
  finish_search(search, entry->offer);
}

void ExportTable::finish_search(SearchRef search, std::shared_ptr<const Export> offer,
                                const Error* error) {
  if (error != nullptr) log::warning("cannot serve {}: {}", search->peer.address, error->what());
  const Found found = std::move(search->found);
  searches_.erase(search);
  found(std::move(offer), error != nullptr && may_pass(*error) ? error : nullptr);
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
  // Whoever is opening an export as the daemon stops must not take it for gone.
  if (is_withdrawn_) return true;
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
