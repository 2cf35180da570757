#include "daemon/exports/change_runner.h"

#include "core/log.h"

namespace farblk {

void check_new_name(const std::string& name, const std::string& action) {
  if (const std::string why = flaw_of_new_name(name); !why.empty())
    throw Error(EINVAL, action, why);
}

std::string flaw_of_new_name(const std::string& name) {
  constexpr std::size_t kLongestPart = 100;
  if (name.empty() || name.size() > kLongestPart)
    return fmt::format("a name must have 1 to {} bytes", kLongestPart);
  if (name.find_first_of("/@") != std::string::npos || printable(name) != name)
    return "a name cannot have '/', '@' or a control character in it";
  return name.starts_with('.') || name.starts_with('-') ? "a name cannot start with '.' or '-'"
                                                        : "";
}

bool can_have_snapshot(const std::string& export_name, const std::string& name) {
  return export_name.find('/') == std::string::npos &&
         export_name.size() + 1 + name.size() <= ExportStore::kLongestName;
}

std::unique_ptr<ExportChange> ChangeRunner::begin(ExportDefinition definition,
                                                  const std::string& action,
                                                  NameLocks::Scope scope) {
  if (has_stopped_) throw Error(ESHUTDOWN, action, "the daemon is stopping");
  return std::make_unique<ExportChange>(parts_, std::move(definition), action, std::move(scope));
}

void ChangeRunner::run(std::unique_ptr<ExportChange> change, std::string success,
                       const Done& done) {
  const auto place = running_.insert(running_.end(), {std::move(change), done});
  place->change->run([this, place, success = std::move(success), done](const Error* error) {
    if (error == nullptr && !success.empty())
      log::info("export {}: {}", place->change->definition().spec.name, success);
    running_.erase(place);
    parts_.volumes.close_unused();
    done(error);
  });
}

void ChangeRunner::stop() {
  has_stopped_ = true;
  const Error stopping(ESHUTDOWN, "the daemon is stopping", "the command may or may not be done",
                       "look at 'farblk export list' when it is back");
  for (const Running& command : std::exchange(running_, {})) command.done(&stopping);
}

void ChangeRunner::require_free(const std::string& name, const std::string& action) const {
  if (const ExportEntry* other = parts_.table.named(name))
    throw Error(EEXIST, action,
                other->snapshot ? "a snapshot has that name already"
                                : "another export has that name, from " + printable(other->place));
}

const ExportEntry& ChangeRunner::available(const std::string& name,
                                           const std::string& action) const {
  const ExportEntry& entry = parts_.table.existing(name, action);
  if (entry.exported) return entry;
  throw Error(ENOMEDIUM, action, printable(name) + " is unavailable", entry.obstacle);
}

std::shared_ptr<NewDisk> ChangeRunner::prepare_disk(DiskRecipe recipe,
                                                    const std::string& action) const try {
  return parts_.storages.prepare(std::move(recipe));
} catch (const Error& error) {
  throw Error(error.code(), action, error.what());
}

const ExportEntry& ChangeRunner::intact(const std::string& name, const std::string& action) const {
  const ExportEntry& entry = available(name, action);
  if (entry.exported->volume->claims().rolling_back_to().empty()) return entry;
  throw Error(EBUSY, action, fmt::format("the rollback of {} has not finished", printable(name)));
}

void ChangeRunner::require_only_name(const ExportEntry& entry, const std::string& action) const {
  if (!entry.exported) return;
  for (const ExportEntry* other : parts_.table.named_for(entry.exported->volume.get())) {
    if (other == &entry) continue;
    throw Error(EBUSY, action,
                fmt::format("{} is also exported as {}", printable(entry.spec.target),
                            printable(other->spec.name)),
                "remove that export first");
  }
}

void refuse_if_moving(const ExportEntry& entry, const std::string& action) {
  if (!entry.exported || entry.exported->volume->moving_to.empty()) return;
  throw Error(EBUSY, action, "it is being moved to " + printable(entry.exported->volume->moving_to),
              "wait for that, or end it with 'farblk export move --cancel " +
                  printable(entry.spec.name) + "'");
}

}  // namespace farblk
