#include "daemon/volume/volume_set.h"

#include <algorithm>

#include "core/log.h"
#include "core/text.h"
#include "storage/local/local_storage.h"
#include "storage/nbd/upstream_storage.h"

namespace farblk {

// It is its own request for the last flush.
struct VolumeSet::Member : Io {
  enum class Stage : std::uint8_t {
    in_use,
    flushing,
    flushing_in_vain,  // Someone has opened it since the flush began.
    flushed,
  };

  VolumeSet* set = nullptr;
  ExportSpec opened_as;
  std::shared_ptr<Volume> volume;
  std::uint64_t known_size = 0;
  std::string known_problem;
  Stage stage = Stage::in_use;
  std::unique_ptr<Disk> view;

  // Only this thread hands out new references, so the answer cannot go stale.
  bool is_unused() const { return volume.use_count() == 1; }
};

VolumeSet::VolumeSet(EventLoop& control, StateStore& store, VolumeOptions options)
    : control_(control),
      store_(store),
      options_(std::move(options)),
      settle_(control, [this] { settle(); }) {}

VolumeSet::~VolumeSet() = default;

std::shared_ptr<Volume> VolumeSet::open(const ExportSpec& spec, Duration patience) {
  if (!spec.is_upstream()) return open(Target::at(spec.target), spec, patience);
  return share(upstream_key(spec.target), spec, patience, [&](const StorageOptions& options) {
    if (options.is_rehearsal) return rehearse_upstream(spec.target, options.id);
    EventLoop& home = *options_.workers[upstreams_opened_++ % options_.workers.size()];
    return open_upstream(home, spec.target, options.id, options_.upstream_outage_limit);
  });
}

std::shared_ptr<Volume> VolumeSet::open(Target target, const ExportSpec& spec, Duration patience) {
  return share(target.key(), spec, patience, [&](const StorageOptions& options) {
    return std::make_shared<LocalStorage>(std::move(target), options);
  });
}

Volume* VolumeSet::find(const Target& target) const {
  const auto found = members_.find(target.key());
  return found == members_.end() ? nullptr : found->second->volume.get();
}

std::shared_ptr<Volume> VolumeSet::share(const std::string& key, const ExportSpec& spec,
                                         Duration patience, const MakeStorage& make) {
  if (const auto found = members_.find(key); found != members_.end()) {
    Member& member = *found->second;
    check_agreement(member, spec);
    if (!spec.read_only) {
      storage_of(*member.volume).make_writable();
      member.volume->take_over_state();
    }
    if (member.stage == Member::Stage::flushing) member.stage = Member::Stage::flushing_in_vain;
    if (member.stage == Member::Stage::flushed) member.stage = Member::Stage::in_use;
    return member.volume;
  }
  auto storage = make(
      {spec.read_only, spec.direct, spec.id, patience, spec.sector_size, options_.is_rehearsal});
  require_unique_id(*storage, spec);
  auto member = std::make_unique<Member>();
  member->set = this;
  member->opened_as = spec;
  member->known_size = storage->geometry().size;
  member->volume =
      std::make_shared<Volume>(control_, store_, storage, options_.claim_grace, spec.sector_size);
  if (const std::uint64_t rest = member->known_size - member->volume->geometry().size; rest != 0) {
    log::warning(
        "the size of {} is not a multiple of its sectors, so its last {} bytes are left out",
        spec.target, rest);
  }
  return members_.emplace(key, std::move(member)).first->second->volume;
}

void VolumeSet::check_agreement(const Member& member, const ExportSpec& spec) {
  const ExportSpec& first = member.opened_as;
  std::string_view setting;
  if (first.sector_size != spec.sector_size) setting = "sector-size";
  if (first.id != spec.id) setting = "id";
  if (first.direct != spec.direct) setting = "direct";
  if (setting.empty()) return;
  throw Error(EINVAL, "cannot open " + printable(spec.target),
              fmt::format("it is open as '{}' with another setting of '{}'", printable(first.name),
                          setting),
              "make them agree; to change it, remove the export first");
}

void VolumeSet::require_unique_id(const Storage& storage, const ExportSpec& spec) const {
  for (const auto& [key, member] : members_) {
    if (member->volume->storage().id() != storage.id()) continue;
    throw Error(EEXIST, "cannot open " + printable(spec.target),
                fmt::format("it has the same id as {}, '{}'", printable(member->opened_as.target),
                            printable(storage.id())),
                "give each an id of its own, or remove the other export first");
  }
}

bool VolumeSet::refresh_sizes() {
  bool changed = false;
  for (const auto& [key, member] : members_) {
    try {
      // Clients must hear of a shrink that a write has found, even if the disk has grown back.
      ManagedStorage& storage = storage_of(*member->volume);
      if (storage.geometry().size >= member->known_size) storage.refresh_size();
    } catch (const Error& error) {
      log::warning("export {}: {}", member->opened_as.name, error.what());
    }
    const std::uint64_t size = member->volume->storage().geometry().size;
    const std::uint64_t before = std::exchange(member->known_size, size);
    if (size == before) continue;
    log::at(size < before ? LogLevel::warning : LogLevel::info, "{} has {} from {} to {} bytes",
            member->opened_as.target, size < before ? "shrunk" : "grown", before, size);
    changed = true;
  }
  return changed;
}

void VolumeSet::report_new_problems() {
  const std::vector<LoopDevice> loops = loop_devices();
  for (const auto& [key, member] : members_) {
    const std::string problem = storage_of(*member->volume).problem(loops);
    const bool is_new = std::exchange(member->known_problem, problem) != problem;
    if (!problem.empty() && is_new) {
      log::error("export {}: {}: {}", member->opened_as.name, member->opened_as.target, problem);
    }
  }
}

void VolumeSet::close_unused() { settle_.schedule(); }

void VolumeSet::flush_all(std::function<void(bool)> done) {
  all_flushed_ = std::move(done);
  settle_.schedule();
}

void VolumeSet::start_flush(Member& member) {
  member.stage = Member::Stage::flushing;
  member.kind = IoKind::flush;
  member.done = [](Io& io) { static_cast<Member&>(io).set->on_flushed(static_cast<Member&>(io)); };
  if (!member.view) member.view = member.volume->open(control_);
  member.view->submit(member);
}

void VolumeSet::on_flushed(Member& member) {
  settle_.schedule();
  const bool in_vain = member.stage == Member::Stage::flushing_in_vain;
  member.stage = in_vain ? Member::Stage::in_use : Member::Stage::flushed;
  if (in_vain) return;
  try {
    if (member.error != 0) throw Error(member.error, "cannot flush it");
    member.volume->claims().mark_clean();
  } catch (const Error& error) {
    member.error = error.code();
    log::error("{}: {}", member.opened_as.target, error.what());
  }
}

void VolumeSet::settle() {
  for (const auto& [key, member] : members_) {
    if (member->stage != Member::Stage::in_use || !(all_flushed_ || member->is_unused())) continue;
    // Another daemon may be writing to what we only read, so it is not ours to call clean.
    if (member->volume->storage().geometry().read_only) {
      member->stage = Member::Stage::flushed;
    } else {
      start_flush(*member);
    }
  }
  const auto is_flushed = [](const auto& entry) {
    return entry.second->stage == Member::Stage::flushed;
  };
  if (!all_flushed_) {
    std::erase_if(members_, [&](const auto& entry) {
      return is_flushed(entry) && entry.second->is_unused();
    });
  } else if (std::ranges::all_of(members_, is_flushed)) {
    std::exchange(all_flushed_, {})(
        std::ranges::all_of(members_, [](const auto& entry) { return entry.second->error == 0; }));
  }
}

}  // namespace farblk
