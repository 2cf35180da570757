#include "daemon/exports/snapshot_commands.h"

#include "core/log.h"
#include "core/system.h"
#include "daemon/exports/snapshot_label.h"
#include "daemon/volume/comparison.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kPauseBetweenAttempts{5};

// The rollback is the disk's writer. So it is refused beside any other, it fences other gateways,
// and no earlier writer resumes afterwards. Its claim says that it has begun, until it has ended.
void plan_rollback(Procedure& steps, const std::shared_ptr<Volume>& volume,
                   const std::shared_ptr<Volume>& snapshot, const ClaimRequest& request) {
  const auto ticket = std::make_shared<std::uint64_t>();
  const auto let_go = [volume, ticket] {
    volume->stack().gate().set_write_mark();
    volume->claims().detach(*ticket, true);
  };
  steps.then_await([volume, request, ticket](const Done& next) {
    if (volume->stack().gate().is_closed())
      throw Error(EBUSY, "it is frozen", "its writes are held");
    volume->acquire_claim(request, [ticket, next](const ClaimResult& result) {
      *ticket = result.ticket;
      if (!result.denial) return next(nullptr);
      const Error refusal(EBUSY, "it cannot be claimed", result.denial->reason);
      next(&refusal);
    });
  });
  steps.on_failure(let_go);
  steps.then_aside(
      [disk = volume->storage(), source = snapshot->storage()] { disk->roll_back_to(*source); });
  steps.then_await([volume](const Done& next) {
    volume->storage()->refresh_size();
    volume->storage()->accept_size();
    if (!volume->claims().keeps_record())
      throw Error(EAGAIN, "another gateway has taken over", "run it again");
    volume->claims().end_rollback();
    volume->claims().store(next);
  });
  steps.then(let_go);
}

}  // namespace

const ExportEntry& SnapshotCommands::existing(const std::string& export_name,
                                              const std::string& name,
                                              const std::string& action) const {
  const ExportEntry& entry = parts_.table.existing(export_name + "@" + name, action);
  if (!entry.snapshot) throw Error(EINVAL, action, "it is an export, and no snapshot");
  return entry;
}

void SnapshotCommands::create(const std::string& export_name, const std::string& name, bool rotates,
                              const Done& done) {
  const std::string whole_name = export_name + "@" + name;
  const std::string action = "cannot take the snapshot " + printable(whole_name);
  check_new_name(name, action);
  if (parts_.table.existing(export_name, action).snapshot)
    throw Error(EINVAL, action, "its export is a snapshot itself", "clone that with --from");
  if (!can_have_snapshot(export_name, name))
    throw Error(EINVAL, action, "the name of its export is too long, or has a '/' in it");
  runner_.require_free(whole_name, action);
  const ExportEntry& origin = runner_.intact(export_name, action);
  const std::shared_ptr<Volume>& volume = origin.exported->volume;
  ExportDefinition snapshot = snapshot_of(origin, name);
  if (snapshot.snapshot) snapshot.snapshot->rotates = rotates;

  auto change = runner_.begin(snapshot, action, {.volume = volume.get()});
  change->make_disk(runner_.prepare_disk({.target = snapshot.spec.target,
                                          .origin = volume->storage(),
                                          .snapshot_label = SnapshotLabel::of(snapshot).text()},
                                         action),
                    volume);
  change->open_disk();
  change->tie_to_disk();
  change->publish();
  runner_.run(std::move(change), "taken", done);
}

void SnapshotCommands::erase(const std::string& export_name, const std::string& name, bool force,
                             const Done& done) {
  const std::string action = "cannot delete the snapshot " + printable(export_name + "@" + name);
  const ExportEntry& entry = existing(export_name, name, action);
  if (!entry.exported && !force) {
    throw Error(ENOMEDIUM, action, "it is unavailable, so its file might stay behind",
                "mount its filesystem, or use --force");
  }
  const Volume* volume = entry.exported ? entry.exported->volume.get() : nullptr;
  runner_.require_only_name(entry, action);
  if (const ExportEntry* origin = parts_.table.named(export_name);
      origin != nullptr && origin->exported && volume != nullptr &&
      origin->exported->volume->claims().rolling_back_to() == volume->id())
    throw Error(EBUSY, action, "the rollback to it has not finished");
  auto change = runner_.begin(entry, action, {.volume = volume, .has_volume_alone = true});
  if (!force) change->require_no_users(kForceFix);
  if (!force && volume != nullptr) change->require_no_other_use(*volume);
  change->erase_own_disk(volume == nullptr);
  runner_.run(std::move(change), "deleted", done);
}

void SnapshotCommands::roll_back(const std::string& export_name, const std::string& name,
                                 const Done& done) {
  const std::string action = "cannot roll back " + printable(export_name);
  const ExportEntry& origin = runner_.available(export_name, action);
  roll_back(origin, runner_.available(existing(export_name, name, action).spec.name, action), false,
            done);
}

void SnapshotCommands::roll_back(const ExportEntry& origin, const ExportEntry& snapshot,
                                 bool only_finishes, const Done& done) {
  const std::string action = "cannot roll back " + printable(origin.spec.name);
  const std::shared_ptr<Volume>& volume = origin.exported->volume;
  refuse_if_moving(origin, action);
  if (origin.exported->read_only) throw Error(EROFS, action, "it is read-only");
  if (rules_of(parts_.table, snapshot) == nullptr) {
    throw Error(EINVAL, action, "that snapshot is orphaned, since it may be of another disk",
                fmt::format("if it is not, run 'farblk set exports/{}/accept_disk 1'",
                            printable(snapshot.spec.name)));
  }
  if (!lies_beside(origin, snapshot)) {
    throw Error(EXDEV, action, "that snapshot is on the storage that the disk has left",
                "clone it there with 'farblk export add --from'");
  }
  auto change = runner_.begin(
      origin, action, {.covers_snapshots = true, .volume = volume.get(), .has_volume_alone = true});
  // Nobody has got the disk since it began, and on Ceph the claims would count its own dead writer.
  if (volume->claims().rolling_back_to().empty()) {
    change->require_no_users(
        "unmap it first; a writer that is gone for good is let go by its grace period, or by the "
        "export's release_claim attribute");
  }
  plan_rollback(change->steps(), volume, snapshot.exported->volume,
                {.claimant = {.owner = parts_.control.random_uuid(),
                              .hostname = local_hostname(),
                              .address = "the server",
                              .session = "rollback"},
                 .transient = true,
                 .rolls_back_to = snapshot.exported->volume->id(),
                 .only_finishes_rollback = only_finishes});
  runner_.run(std::move(change), "rolled back to " + snapshot.spec.name, done);
}

void SnapshotCommands::finish_rollbacks() {
  if (parts_.control.now() < next_finishing_) return;
  const Done report = [](const Error* error) {
    if (error != nullptr)
      log::at(error->code() == EBUSY ? LogLevel::debug : LogLevel::error, "{}", error->what());
  };
  for (const auto& [name, entry] : parts_.table.named()) {
    if (!entry.exported || parts_.locks.is_locked(name)) continue;
    const std::string& wanted = entry.exported->volume->claims().rolling_back_to();
    if (wanted.empty()) continue;
    for (const ExportEntry* snapshot : parts_.table.snapshots_of(name)) {
      if (!snapshot->exported || snapshot->exported->volume->id() != wanted) continue;
      next_finishing_ = parts_.control.now() + kPauseBetweenAttempts;
      try {
        roll_back(entry, *snapshot, true, report);
      } catch (const Error& error) {
        report(&error);
      }
    }
  }
}

void SnapshotCommands::abandon_rollback(const std::string& export_name, const Done& done) {
  const std::string action = "cannot accept the disk of " + printable(export_name);
  const ExportEntry& entry = runner_.available(export_name, action);
  const std::shared_ptr<Volume>& volume = entry.exported->volume;
  if (!volume->claims().keeps_record())
    throw Error(EROFS, action, "this daemon only reads it, or stands by");
  auto change = runner_.begin(entry, action, {.volume = volume.get(), .has_volume_alone = true});
  change->steps().then_await([volume](const Done& next) {
    volume->claims().end_rollback();
    volume->claims().store(next);
  });
  runner_.run(std::move(change), "an operator has given up its rollback", done);
}

void SnapshotCommands::compare(const std::string& export_name, const std::string& old_name,
                               const std::string& new_name, const Compared& done) {
  const std::string action = "cannot compare the snapshots of " + printable(export_name);
  const auto volume_of = [&](const std::string& name) {
    return runner_.available(existing(export_name, name, action).spec.name, action)
        .exported->volume;
  };
  const auto older = volume_of(old_name);
  const auto newer = volume_of(new_name);
  comparers_.fetch(
      [comparison = comparison_of(*newer, *older), size = newer->geometry().size,
       stop = comparers_.cancellation()] {
        std::vector<ByteRange> differences;
        for (std::uint64_t offset = 0; offset < size && !stop.stop_requested();
             offset += kComparedAtOnce) {
          for (const ByteRange range :
               comparison({offset, std::min(kComparedAtOnce, size - offset)}))
            append_range(differences, range);
        }
        return differences;
      },
      done);
}

}  // namespace farblk
