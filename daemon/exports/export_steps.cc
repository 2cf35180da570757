// The part of ExportCommands that runs commands, and the steps of which they are made.
#include <algorithm>

#include "core/log.h"
#include "daemon/exports/export_commands.h"
#include "storage/local/new_image.h"

namespace farblk {
namespace {

// A client that has just disconnected still counts for a moment.
constexpr std::chrono::milliseconds kLeavingUserPatience{500};
constexpr std::chrono::seconds kClosingPatience{5};

// Empty if nobody uses the export.
std::string describe_users(const Export& offer) {
  const auto holders =
      offer.volume->stands_by() ? std::vector<ClaimInfo>() : offer.volume->claims().holders();
  const std::size_t connections = offer.meter->view_count();
  for (const ClaimInfo& claim : holders) {
    if (offer.read_only || (claim.attached && connections == 0)) continue;  // Under another name.
    return printable(fmt::format("{} at {} {}", claim.claimant.hostname, claim.claimant.address,
                                 claim.attached ? "writes to it" : "is expected back"));
  }
  return connections == 0 ? "" : fmt::format("it is open on {} connection(s)", connections);
}

void note_snapshot_taken(ExportDefinition& definition, Duration pause) {
  auto& snapshot = definition.snapshot;
  if (!snapshot) return;
  snapshot->taken_at = std::chrono::system_clock::to_time_t(std::chrono::system_clock::now());
  snapshot->pause = std::chrono::duration_cast<std::chrono::microseconds>(pause);
}

}  // namespace

ExportCommands::ExportCommands(EventLoop& control, ExportTable& table, VolumeSet& volumes,
                               Standstills& standstills, std::shared_ptr<ExportStore> store,
                               std::function<void()> changed)
    : control_(control),
      table_(table),
      volumes_(volumes),
      standstills_(standstills),
      store_(std::move(store)),
      changed_(std::move(changed)) {}

ExportCommands::CommandRef ExportCommands::begin(ExportDefinition definition, std::string action,
                                                 bool makes_file) {
  if (has_stopped_) throw Error(ESHUTDOWN, action, "the daemon is stopping");
  if (definition.origin == ExportOrigin::store) {
    store_->require_taken();
    definition.place = store_->place_of(definition.spec.name);
  }
  auto command = std::make_unique<Command>();
  command->reservation =
      table_.reserve(definition.spec.name, makes_file ? definition.spec.target : "");
  command->definition = std::make_shared<ExportDefinition>(std::move(definition));
  command->steps = std::make_shared<Procedure>(control_, std::move(action));
  return command;
}

void ExportCommands::run(CommandRef command, std::string success, const Done& done) {
  command->done = done;
  const auto place = commands_.insert(commands_.end(), std::move(command));
  (*place)->steps->run([this, place, success = std::move(success), done](const Error* error) {
    if (error == nullptr && !success.empty())
      log::info("export {}: {}", (*place)->definition->spec.name, success);
    commands_.erase(place);
    volumes_.close_unused();
    done(error);
  });
}

void ExportCommands::stop() {
  has_stopped_ = true;
  const Error stopping(ESHUTDOWN, "the daemon is stopping", "the command may or may not be done",
                       "look at 'farblk export list' when it is back");
  for (const CommandRef& command : std::exchange(commands_, {})) command->done(&stopping);
}

void ExportCommands::plan_image(Command& command, std::optional<std::uint64_t> size,
                                bool preallocate) {
  Procedure& steps = *command.steps;
  const auto definition = command.definition;
  const auto image = std::make_shared<NewImage>(definition->spec.target);
  steps.then_aside([image] { image->begin(); });
  steps.on_failure_aside([image, definition, store = store_] {
    image->discard();
    store->remove(definition->spec.name);
  });
  if (command.origin) plan_clone(command, image);
  steps.then_aside([=, store = store_] {
    if (size) image->grow(*size);
    if (preallocate) image->preallocate();
    definition->made_inode = image->finish(definition->snapshot.has_value());
    store->save_tentatively(*definition);
    image->publish();
  });
}

// The clone is synced only after the gate has opened: later writes cannot change it any more.
void ExportCommands::plan_clone(Command& command, const std::shared_ptr<NewImage>& image) {
  Procedure& steps = *command.steps;
  steps.on_failure([&command] { command.standstill.reset(); });
  steps.then_await([this, &command](const Done& next) {
    std::vector<Standstills::Subject> subjects;
    subjects.push_back(standstills_.subject_for(command.origin));
    command.standstill = standstills_.begin(std::move(subjects),
                                            [&command, next](TimePoint since, const Error* error) {
                                              command.still_since = since;
                                              next(error);
                                            });
  });
  steps.then_aside([image, storage = volumes_.shared_storage_of(*command.origin)] {
    image->clone(storage->image_file().value().descriptor);
  });
  steps.then([this, &command] {
    command.standstill.reset();
    note_snapshot_taken(*command.definition, control_.now() - command.still_since);
  });
}

void ExportCommands::plan_own_snapshot(Command& command, const std::string& name) {
  const auto storage = volumes_.shared_storage_of(*command.origin);
  const auto definition = command.definition;
  command.steps->then_aside([=] {
    const OwnSnapshots::Taken taken = storage->own_snapshots()->take(name);
    definition->made_inode = taken.id;
    note_snapshot_taken(*definition, taken.pause);
  });
  command.steps->on_failure_aside([=, store = store_] {
    storage->own_snapshots()->remove(definition->made_inode);
    store->remove(definition->spec.name);
  });
}

void ExportCommands::plan_opening(Command& command) {
  command.steps->then_await([this, &command](const Done& next) {
    table_.open(*command.definition, kLivePatience,
                [&command, next, alive = std::weak_ptr(command.steps)](const ExportEntry& entry,
                                                                       const Error* error) {
                  if (alive.expired()) return;
                  command.offer = entry.offer;
                  next(error);
                });
  });
}

void ExportCommands::plan_publishing(Command& command) {
  if (command.definition->origin == ExportOrigin::store) {
    command.steps->then_aside(
        [definition = command.definition, store = store_] { store->save(*definition); });
  }
  command.steps->then([this, &command] {
    const ExportEntry* earlier = table_.named(command.definition->spec.name);
    table_.put({*command.definition, command.offer, earlier != nullptr ? earlier->obstacle : ""});
    changed_();
  });
}

void ExportCommands::plan_check_for_users(Command& command, std::string fix) {
  const auto users = [this, name = command.definition->spec.name] {
    const ExportEntry* entry = table_.named(name);
    return entry != nullptr && entry->offer ? describe_users(*entry->offer) : "";
  };
  command.steps->then_wait_for([users] { return users().empty(); }, kLeavingUserPatience);
  command.steps->then([users, fix = std::move(fix)] {
    if (const std::string who = users(); !who.empty()) throw Error(EBUSY, "it is in use", who, fix);
  });
}

void ExportCommands::plan_removal(Command& command, Procedure::Work delete_file) {
  Procedure& steps = *command.steps;
  const std::string name = command.definition->spec.name;
  if (delete_file) steps.then_aside(std::move(delete_file));
  if (command.definition->origin == ExportOrigin::store)
    steps.then_aside([store = store_, name] { store->remove(name); });
  steps.then([this, &command, name] {
    const ExportEntry* entry = table_.named(name);
    if (entry != nullptr && entry->offer && other_name_of(*entry->offer).empty())
      command.removed_volume = volumes_.presence_of(*entry->offer->volume);
    table_.erase(name);
    changed_();
  });
}

// So that the caller can hand the disk to another program, or export it with other options.
void ExportCommands::plan_wait_for_closing(Command& command) {
  command.steps->then_wait_for(
      [this, &command] {
        volumes_.close_unused();
        return command.removed_volume.expired();
      },
      kClosingPatience);
}

std::string ExportCommands::other_name_of(const Export& offer) const {
  for (const auto& [name, entry] : table_.named()) {
    if (name != offer.name && entry.offer && entry.offer->volume == offer.volume) return name;
  }
  return "";
}

}  // namespace farblk
