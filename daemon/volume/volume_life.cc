#include "daemon/volume/volume_life.h"

#include "core/log.h"
#include "core/net/uri.h"
#include "core/text.h"

namespace farblk {
namespace {

std::optional<Contradiction> disagreement(const VolumeRequest& first, const VolumeRequest& next) {
  std::string_view setting;
  if (first.sector_size != next.sector_size) setting = "sector-size";
  if (first.id != next.id) setting = "id";
  if (first.direct != next.direct) setting = "direct";
  if (setting.empty()) return std::nullopt;
  return Contradiction(EEXIST, "cannot open " + printable(next.target),
                       fmt::format("it is open as '{}' with another setting of '{}'",
                                   printable(first.name), setting),
                       "make them agree; to change it, remove the export first");
}

void warn_of_partial_sector(const std::string& target, Volume& volume) {
  const std::uint64_t rest = volume.storage()->geometry().size - volume.geometry().size;
  if (rest == 0) return;
  log::warning("the size of {} is not a multiple of its sectors, so its last {} bytes are left out",
               target, rest);
}

}  // namespace

VolumeLife::VolumeLife(VolumeCommons& commons, const std::shared_ptr<Source>& source,
                       VolumeRequest request, const Opened& opened,
                       std::function<void(VolumeLife&)> gone)
    : commons_(commons),
      key_(source->key()),
      request_(std::move(request)),
      gone_(std::move(gone)),
      disk_calls_(commons.control, commons.helpers),
      growth_calls_(commons.control, commons.helpers),
      last_calls_(commons.control, commons.helpers),
      state_calls_(commons.control, commons.files->helpers()) {
  const StorageOptions options{.read_only = request_.read_only,
                               .direct = request_.direct,
                               .id = request_.id,
                               .patience = request_.patience,
                               .sector_size = request_.sector_size,
                               .is_dry_run = commons.options.is_dry_run,
                               .outage_limit = commons.options.upstream_outage_limit};
  disk_calls_.fetch([source, options] { return source->open(options); },
                    [this, opened](std::shared_ptr<ManagedStorage> storage, const Error* failure) {
                      if (failure != nullptr) return finish_opening(opened, failure);
                      storage_ = std::move(storage);
                      const std::vector<EventLoop*>& workers = commons_.options.workers;
                      storage_->start(*workers[commons_.storages_started++ % workers.size()]);
                      load_state(opened);
                    });
}

// Those who still wait for a claim keep the volume alive, and it them.
VolumeLife::~VolumeLife() {
  if (volume_) volume_->drop_waiters();
}

// Opening.

std::optional<Contradiction> VolumeLife::clash_over(const std::string& id) const {
  const auto other = commons_.by_id.find(id);
  if (other == commons_.by_id.end() || other->second == this) return std::nullopt;
  return Contradiction(EEXIST, "cannot open " + printable(request_.target),
                       fmt::format("it has the same id as {}, '{}'",
                                   printable(other->second->request_.target), printable(id)),
                       "give each an id of its own, or remove the other export first");
}

void VolumeLife::share(const VolumeRequest& request, const Opened& opened,
                       std::function<void()> retry) {
  if (stage_ == Stage::opening || stage_ == Stage::closing)
    return waiting_opens_.push_back(std::move(retry));
  if (const auto contradiction = disagreement(request_, request))
    return opened(nullptr, &*contradiction);
  request_.is_found &= request.is_found;
  if (stage_ == Stage::flushing) stage_ = Stage::flushing_in_vain;
  if (request.read_only || volume_->is_writable()) return opened(volume_, nullptr);

  stage_ = Stage::opening;
  disk_calls_.offload([storage = storage_] { storage->make_writable(); },
                      [this, opened](const Error* failure) {
                        failure != nullptr ? finish_opening(opened, failure) : load_state(opened);
                      });
}

void VolumeLife::retry_waiting_opens() {
  for (const auto& retry : std::exchange(waiting_opens_, {})) retry();
}

void VolumeLife::load_state(const Opened& opened) {
  const StoredVolume::Forwarding forwarded{std::exchange(request_.forwarded, std::nullopt),
                                           commons_.options.is_dry_run};
  const auto load = [=, this](std::optional<StateRecord> shared, const Error* out_of_reach) {
    if (out_of_reach != nullptr) return finish_opening(opened, out_of_reach);
    StoredVolume::StorageFacts facts(*storage_, request_.target);
    facts.has_gateways = storage_->arbiter() != nullptr;
    facts.shared_record = std::move(shared);
    // The other may be storing its record as we load it. But this may be just a copy of that disk.
    const auto clash = clash_over(facts.id);
    if (clash) facts.former_ids.clear();
    state_calls_.fetch(
        [=, files = commons_.files] { return StoredVolume::load(*files, facts, forwarded); },
        [this, opened, clash](const StoredVolume& stored, const Error* unreadable) {
          if (clash && !stored.is_elsewhere) return finish_opening(opened, &*clash);
          unreadable != nullptr ? finish_opening(opened, unreadable) : survey(stored, opened);
        });
  };
  // Once there is a volume, only its gateway calls the arbiter.
  if (storage_->arbiter() == nullptr) return load(std::nullopt, nullptr);
  if (volume_) return finish_opening(opened, nullptr);
  disk_calls_.fetch(
      [=, storage = storage_] { return StoredVolume::load_shared(*storage, forwarded); }, load);
}

void VolumeLife::survey(const StoredVolume& stored, const Opened& opened) {
  if (stored.is_elsewhere) {
    const Moved moved(stored, request_.target);
    return finish_opening(opened, &moved);
  }
  if (const auto clash = clash_over(stored.id)) return finish_opening(opened, &*clash);
  commons_.by_id[id_ = stored.id] = this;
  disk_calls_.fetch(
      [storage = storage_, request = request_, stored, is_dry = commons_.options.is_dry_run] {
        return DiskSurvey::of(*storage, request, stored, is_dry);
      },
      [this, stored, opened](const DiskSurvey& found, const Error* failure) {
        if (failure != nullptr) return finish_opening(opened, failure);
        try {
          make_volume(stored, found);
        } catch (const Error& damage) {
          return finish_opening(opened, &damage);
        }
        finish_opening(opened, nullptr);
      });
}

// Or goes on with one that was read-only until now.
void VolumeLife::make_volume(const StoredVolume& stored, const DiskSurvey& survey) {
  const VolumeOptions& options = commons_.options;
  if (volume_) {
    volume_->take_over_state(stored);
  } else {
    volume_ = std::make_shared<Volume>(commons_.control, commons_.files, storage_, stored,
                                       options.claim_grace, survey.imposed_sector_size,
                                       options.on_out_of_reach);
    volume_->vitals.space = survey.space;
    known_size_ = storage_->geometry().size;
    known_rollbacks_ = volume_->claims().rollbacks();
    request_.past = {true, stored.id, survey.notes.sector_size};
    warn_of_partial_sector(request_.target, *volume_);
    if (!options.is_dry_run) commons_.watch.add(volume_, request_.name);
  }
  volume_->notes() = survey.notes;
  volume_->notes().sector_size = request_.past.sector_size;
  if (survey.was_rewritten) volume_->claims().note_rewrite();
}

void VolumeLife::finish_opening(const Opened& opened, const Error* failure) {
  if (!volume_) {
    release_storage();
    return opened(nullptr, failure);
  }
  stage_ = Stage::in_use;
  opened(failure == nullptr ? volume_ : nullptr, failure);
  retry_waiting_opens();
}

// In use.

void VolumeLife::grow(std::optional<std::uint64_t> size, bool stays_thick, Done finished) {
  if (!disk_calls_.is_idle()) {
    throw Error(EBUSY, "cannot resize " + printable(request_.target),
                "an earlier change to it has not finished",
                "check whether its filesystem is frozen or hangs");
  }
  disk_calls_.offload(
      [storage = storage_, size, stays_thick] {
        if (size) storage->grow(*size, stays_thick);
        storage->settle();
      },
      [keep_open = volume_, finished = std::move(finished)](const Error* failure) {
        finished(failure);
      });
}

void VolumeLife::replace_storage(const std::string& key, const NextStorage& arrival,
                                 const Done& finished) {
  const auto finish = [=, this, moves = volume_->notes().placement.moves](const Error* failure) {
    if (failure != nullptr) return finished(failure);
    key_ = key;
    request_.target = arrival.place;
    if (is_address(arrival.place)) {
      request_.id.clear();
      request_.direct = false;
    }
    auto former = std::exchange(storage_, arrival.storage);
    former->stop();
    // Without the link, a storage that had its id from id= would pass for a disk of its own.
    const StorageLink link{volume_->id(), moves};
    const std::string id = former->own_id();
    last_calls_.offload([files = commons_.files, link, id,
                         last_reference = std::move(former)] { link.save(*files, id); },
                        [](const Error* unsaved) {
                          if (unsaved != nullptr) log::warning("{}", unsaved->what());
                        });
    finished(nullptr);
  };
  volume_->replace_storage(arrival, request_.target, finish);
}

void VolumeLife::settle_growth() {
  if (!growth_calls_.is_idle() || stage_ != Stage::in_use) return;
  growth_calls_.offload([storage = storage_] { storage->settle(); },
                        [this, keep_open = volume_](const Error* failure) {
                          failure != nullptr ? log::warning("{}", failure->what())
                                             : commons_.options.on_growth();
                        });
}

bool VolumeLife::refresh_size() {
  if (!volume_) return false;
  // A rollback may shrink the disk, through another gateway too.
  if (const Claims& claims = volume_->claims(); claims.rollbacks() != known_rollbacks_) {
    if (claims.rolling_back_to().empty()) known_rollbacks_ = claims.rollbacks();
    storage_->accept_size();
    known_size_ = std::min(known_size_, storage_->geometry().size);
  }
  try {
    // Clients must hear of a shrink that a write has found, even if the disk has grown back.
    if (storage_->geometry().size >= known_size_) storage_->refresh_size();
  } catch (const Error& failure) {
    log::warning("export {}: {}", request_.name, failure.what());
  }
  if (storage_->has_unsettled_growth()) settle_growth();
  const std::uint64_t size = storage_->geometry().size;
  const std::uint64_t before = std::exchange(known_size_, size);
  if (size == before) return false;
  log::at(size < before ? LogLevel::warning : LogLevel::info, "{} has {} from {} to {} bytes",
          request_.target, size < before ? "shrunk" : "grown", before, size);
  return true;
}

void VolumeLife::report_new_problem(const std::vector<LoopDevice>& loops) {
  if (!volume_) return;
  const std::string problem = volume_->problem(loops);
  if (std::exchange(known_problem_, problem) != problem && !problem.empty())
    log::error("export {}: {}: {}", request_.name, request_.target, problem);
}

// Closing.

void VolumeLife::stop() {
  is_stopping_ = true;
  waiting_opens_.clear();
  if (stage_ == Stage::closing) return;
  disk_calls_.cancel();
  growth_calls_.cancel();
  state_calls_.cancel();
  if (stage_ == Stage::opening) volume_ ? void(stage_ = Stage::in_use) : release_storage();
}

void VolumeLife::close() {
  // Another daemon may be writing to what we only read, so it is not ours to call clean.
  if (!volume_->claims().keeps_record()) return release_storage();
  stage_ = Stage::flushing;
  kind = IoKind::flush;
  done = [](Io& io) { static_cast<VolumeLife&>(io).on_flushed(); };
  if (!view_) view_ = volume_->stack().open_ungated(commons_.control);
  view_->submit(*this);
}

void VolumeLife::on_flushed() {
  if (error != 0) {
    log::error("{}: cannot flush it: {}", request_.target, errno_text(error));
    commons_.is_all_safe = false;
  }
  if (error != 0 || stage_ != Stage::flushing) return store_claims();
  Claims& claims = volume_->claims();
  claims.mark_clean();
  // It has lost its last name, so its record would otherwise stay for ever.
  const bool may_forget = !is_stopping_ && !request_.is_found && claims.may_be_forgotten();
  if (!may_forget && !claims.lacks_fingerprint()) return store_claims();
  last_calls_.fetch(
      [storage = storage_, notes = volume_->notes(), may_forget] {
        return DiskFarewell::of(*storage, notes, may_forget);
      },
      [this](const DiskFarewell& farewell, const Error*) { finish_record(farewell); });
}

void VolumeLife::finish_record(const DiskFarewell& farewell) {
  if (stage_ == Stage::flushing && farewell.is_record_needless) {
    volume_->claims().forget();
  } else if (stage_ == Stage::flushing && !volume_->notes().fingerprint) {
    volume_->notes().fingerprint = farewell.fingerprint;
  }
  store_claims();
}

void VolumeLife::store_claims() {
  // Posted, because the volume cannot be destroyed from one of its own callbacks.
  const auto go_on = lifeline_.guard_on(commons_.control, [this] { finish_flushing(); });
  if (stage_ != Stage::flushing) return go_on();
  volume_->claims().store([this, go_on](const Error* failure) {
    if (failure != nullptr && failure->code() != kNotServedHere) {
      log::error("{}: {}", request_.target, failure->what());
      commons_.is_all_safe = false;
    }
    go_on();
  });
}

void VolumeLife::finish_flushing() {
  if (stage_ == Stage::flushing_in_vain) {
    stage_ = Stage::in_use;
    volume_->claims().remember();
  } else if (stage_ == Stage::flushing) {
    // A grace period may have ended meanwhile.
    volume_->claims().is_storing() ? store_claims() : release_storage();
  }
}

// On a helper thread, because closing a file or device can wait for it too.
void VolumeLife::release_storage() {
  stage_ = Stage::closing;
  view_.reset();
  volume_.reset();
  if (storage_) storage_->stop();
  // No state file is touched any more, so another disk may have the id.
  commons_.by_id.erase(std::exchange(id_, {}));
  disk_calls_.offload([last_reference = std::move(storage_)] {},
                      [this, gone = gone_](const Error*) { gone(*this); });
}

}  // namespace farblk
