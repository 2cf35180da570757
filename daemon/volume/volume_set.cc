// The part of VolumeSet that opens volumes and watches them.
#include "daemon/volume/volume_set.h"

#include "core/log.h"
#include "core/log_audience.h"
#include "core/text.h"
#include "daemon/volume/volume_member.h"

namespace farblk {
namespace {

// Each volume uses at most one at a time, so this many would have to hang before others wait.
constexpr std::size_t kMostVolumeHelpers = 1024;

std::optional<Error> disagreement(const ExportSpec& first, const ExportSpec& spec) {
  std::string_view setting;
  if (first.sector_size != spec.sector_size) setting = "sector-size";
  if (first.id != spec.id) setting = "id";
  if (first.direct != spec.direct) setting = "direct";
  if (setting.empty()) return std::nullopt;
  return Error(EEXIST, "cannot open " + printable(spec.target),
               fmt::format("it is open as '{}' with another setting of '{}'", printable(first.name),
                           setting),
               "make them agree; to change it, remove the export first");
}

void warn_of_partial_sector(const std::string& target, Volume& volume) {
  const std::uint64_t rest = volume.storage().geometry().size - volume.geometry().size;
  if (rest == 0) return;
  log::warning("the size of {} is not a multiple of its sectors, so its last {} bytes are left out",
               target, rest);
}

}  // namespace

VolumeSet::VolumeSet(EventLoop& control, std::shared_ptr<StateFiles> files, VolumeOptions options)
    : control_(control),
      files_(std::move(files)),
      options_(std::move(options)),
      helpers_(std::make_shared<Helpers>(kMostVolumeHelpers)),
      watch_(control, helpers_),
      look_for_unused_(control, [this] { look_for_unused(); }) {
  Helpers::keep_spare_thread();
}

VolumeSet::~VolumeSet() = default;

const Volume* VolumeSet::find(const Source& source) const {
  const auto found = members_.find(source.key());
  return found == members_.end() ? nullptr : found->second->volume.get();
}

std::weak_ptr<const void> VolumeSet::presence_of(Volume& volume) const {
  return members_by_id_.at(volume.storage().id())->weak_from_this();
}

std::shared_ptr<const ManagedStorage> VolumeSet::shared_storage_of(Volume& volume) const {
  return members_by_id_.at(volume.storage().id())->storage;
}

void VolumeSet::open(const std::shared_ptr<Source>& source, const ExportSpec& spec,
                     const DiskPast& past, Duration patience, const Opened& done) {
  std::shared_ptr<Member>& member = members_[source->key()];
  if (!member) {
    member = std::make_shared<Member>(*this);
    member->key = source->key();
    member->opened_as = spec;
    member->past = past;
    open_storage(*member, source, patience, done);
  } else if (member->stage == Member::Stage::opening || member->stage == Member::Stage::closing) {
    member->waiting_opens.emplace_back(
        log::carry([=, this] { open(source, spec, past, patience, done); }));
  } else {
    share(*member, spec, done);
  }
}

void VolumeSet::share(Member& member, const ExportSpec& spec, const Opened& done) {
  if (const auto error = disagreement(member.opened_as, spec)) return done(nullptr, &*error);
  if (member.stage == Member::Stage::flushing) member.stage = Member::Stage::flushing_in_vain;
  const bool is_writable = member.volume->gateway() != nullptr
                               ? !member.storage->geometry().read_only
                               : member.volume->claims().keeps_record();
  if (spec.read_only || is_writable) return done(member.volume, nullptr);

  member.stage = Member::Stage::opening;
  member.disk_calls.offload([storage = member.storage] { storage->make_writable(); },
                            [this, &member, done](const Error* error) {
                              if (error != nullptr) return finish_opening(member, done, error);
                              load_state(member, done);
                            });
}

void VolumeSet::open_storage(Member& member, const std::shared_ptr<Source>& source,
                             Duration patience, const Opened& done) {
  const ExportSpec& spec = member.opened_as;
  const StorageOptions options{.read_only = spec.read_only,
                               .direct = spec.direct,
                               .id = spec.id,
                               .patience = patience,
                               .sector_size = spec.sector_size,
                               .is_dry_run = options_.is_dry_run,
                               .outage_limit = options_.upstream_outage_limit};
  member.disk_calls.fetch(
      [source, options] { return source->open(options); },
      [this, &member, done](std::shared_ptr<ManagedStorage> storage, const Error* error) {
        if (error != nullptr) return finish_opening(member, done, error);
        member.storage = std::move(storage);
        try {
          claim_id(member);
        } catch (const Error& clash) {
          return finish_opening(member, done, &clash);
        }
        member.storage->start(*options_.workers[storages_started_++ % options_.workers.size()]);
        load_state(member, done);
      });
}

// The state files are named after the id, so two disks must never share one.
void VolumeSet::claim_id(Member& member) {
  const std::string& id = member.storage->id();
  if (const auto [other, is_free] = members_by_id_.emplace(id, &member); !is_free) {
    throw Error(EEXIST, "cannot open " + printable(member.opened_as.target),
                fmt::format("it has the same id as {}, '{}'",
                            printable(other->second->opened_as.target), printable(id)),
                "give each an id of its own, or remove the other export first");
  }
  member.id = id;
}

void VolumeSet::load_state(Member& member, const Opened& done) {
  member.state_calls.fetch(
      [files = files_, names = VolumeRecords::Names(*member.storage)] {
        return VolumeRecords::load(*files, names);
      },
      [this, &member, done](const VolumeRecords& records, const Error* error) {
        if (error != nullptr) return finish_opening(member, done, error);
        survey(member, records, done);
      });
}

void VolumeSet::survey(Member& member, const VolumeRecords& records, const Opened& done) {
  member.disk_calls.fetch(
      [storage = member.storage, spec = member.opened_as, past = member.past,
       record = records.claims, is_dry_run = options_.is_dry_run] {
        return DiskSurvey::of(*storage, spec, past, record, is_dry_run);
      },
      [this, &member, records, done](const DiskSurvey& survey, const Error* error) {
        if (error != nullptr) return finish_opening(member, done, error);
        try {
          make_volume(member, records, survey);
        } catch (const Error& damage) {
          return finish_opening(member, done, &damage);
        }
        finish_opening(member, done, nullptr);
      });
}

// Or goes on with one that was read-only until now.
void VolumeSet::make_volume(Member& member, const VolumeRecords& records,
                            const DiskSurvey& survey) {
  if (member.volume) {
    member.volume->take_over_state(records);
  } else {
    member.volume =
        std::make_shared<Volume>(control_, files_, member.storage, records, options_.claim_grace,
                                 survey.imposed_sector_size, options_.on_cut_off);
    member.volume->vitals.space = survey.space;
    member.known_size = member.storage->geometry().size;
    member.past = {true, member.id, survey.notes.sector_size};
    warn_of_partial_sector(member.opened_as.target, *member.volume);
    if (!options_.is_dry_run) watch_.add(member.volume, member.storage, member.opened_as.name);
  }
  Claims& claims = member.volume->claims();
  claims.notes() = survey.notes;
  claims.notes().sector_size = member.past.sector_size;
  if (survey.was_rewritten) claims.note_rewrite();
}

void VolumeSet::finish_opening(Member& member, const Opened& done, const Error* error) {
  if (!member.volume) {
    release_storage(member);
    return done(nullptr, error);
  }
  member.stage = Member::Stage::in_use;
  done(error == nullptr ? member.volume : nullptr, error);
  member.retry_waiting_opens();
}

void VolumeSet::grow(const std::shared_ptr<Volume>& volume, std::optional<std::uint64_t> size,
                     Done done) {
  Member& member = *members_by_id_.at(volume->storage().id());
  if (!member.disk_calls.is_idle()) {
    throw Error(EBUSY, "cannot resize " + printable(member.opened_as.target),
                "an earlier change to it has not finished",
                "check whether its filesystem is frozen or hangs");
  }
  member.disk_calls.offload(
      [storage = member.storage, size] {
        if (size) storage->grow(*size);
        storage->settle();
      },
      [keep_open = volume, done = std::move(done)](const Error* error) { done(error); });
}

void VolumeSet::settle_growth(Member& member) {
  if (!member.growth_calls.is_idle() || member.stage != Member::Stage::in_use) return;
  member.growth_calls.offload([storage = member.storage] { storage->settle(); },
                              [this, keep_open = member.volume](const Error* error) {
                                error != nullptr ? log::warning("{}", error->what())
                                                 : options_.on_growth();
                              });
}

bool VolumeSet::refresh_sizes() {
  bool changed = false;
  for (const auto& [key, member] : members_) {
    if (!member->volume) continue;
    ManagedStorage& storage = *member->storage;
    try {
      // Clients must hear of a shrink that a write has found, even if the disk has grown back.
      if (storage.geometry().size >= member->known_size) storage.refresh_size();
    } catch (const Error& error) {
      log::warning("export {}: {}", member->opened_as.name, error.what());
    }
    if (storage.has_unsettled_growth()) settle_growth(*member);
    const std::uint64_t size = storage.geometry().size;
    const std::uint64_t before = std::exchange(member->known_size, size);
    if (size == before) continue;
    log::at(size < before ? LogLevel::warning : LogLevel::info, "{} has {} from {} to {} bytes",
            member->opened_as.target, size < before ? "shrunk" : "grown", before, size);
    changed = true;
  }
  return changed;
}

std::string VolumeSet::problem_of(Volume& volume, const std::vector<LoopDevice>& loops) {
  const Gateway* gateway = volume.gateway();
  if (gateway != nullptr && !gateway->problem().empty()) return gateway->problem();
  if (std::string problem = storage_of(volume).problem(loops); !problem.empty()) return problem;
  if (volume.vitals.is_written_by_another) {
    return "another program has written to it, so what its writer has cached may be wrong; unmap "
           "and check it, then write 1 to the export's accept_disk attribute";
  }
  if (volume.vitals.is_pool_full || volume.fullness().is_full(volume.claims().loop().now())) {
    return "its pool is full, so writes that need room wait or fail; delete snapshots, trim disks "
           "or enlarge the pool";
  }
  return {};
}

void VolumeSet::report_new_problems() {
  const std::vector<LoopDevice> loops = loop_devices();
  for (const auto& [key, member] : members_) {
    if (!member->volume) continue;
    const std::string problem = problem_of(*member->volume, loops);
    const bool is_new = std::exchange(member->known_problem, problem) != problem;
    if (!problem.empty() && is_new) {
      log::error("export {}: {}: {}", member->opened_as.name, member->opened_as.target, problem);
    }
  }
}

}  // namespace farblk
