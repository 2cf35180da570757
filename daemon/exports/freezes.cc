#include "daemon/exports/freezes.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/log.h"

namespace farblk {

std::shared_ptr<void> Freezes::begin(const std::string& id, std::span<const std::string> names,
                                     std::chrono::milliseconds timeout, Done frozen) {
  if (freezes_.contains(id)) throw Error(EEXIST, "cannot freeze", "another freeze has that id");
  std::set<const Volume*> volumes;
  std::vector<std::shared_ptr<Volume>> subjects;
  for (const std::string& name : names) {
    const ExportEntry* entry = table_.named(name);
    const std::string action = "cannot freeze " + printable(name);
    if (entry == nullptr) {
      throw Error(ENOENT, action, "there is no such export",
                  "'farblk export list' shows the names");
    }
    if (!entry->exported) throw Error(ENOMEDIUM, action, "it is unavailable", entry->obstacle);
    if (entry->exported->volume->has_other_servers()) {
      throw Error(EOPNOTSUPP, action, "its writer could go on through another gateway",
                  "use 'farblk snapshot create'");
    }
    if (!entry->exported->volume->claims().rolling_back_to().empty())
      throw Error(EBUSY, action, kAwaitsRollback);
    if (volumes.insert(entry->exported->volume.get()).second)
      subjects.push_back(entry->exported->volume);
  }

  const auto on_timeout = [this, id, seconds = std::chrono::duration<double>(timeout).count()] {
    end_early(freezes_.at(id), fmt::format("its timeout of {} s has passed", seconds));
  };
  Freeze& freeze = freezes_.try_emplace(id, control_, on_timeout).first->second;
  freeze.names = printable(fmt::to_string(fmt::join(names, ", ")));
  freeze.volumes = std::move(volumes);
  freeze.frozen = std::move(frozen);
  freeze.deadline.start(timeout);
  freeze.standstill =
      standstills_.begin(subjects, [this, &freeze, timeout](TimePoint, const Error* error) {
        on_reached(freeze, timeout, error);
      });
  // Posted, since the lease may end inside a call to `frozen`.
  return {this, lifeline_.guard_on(control_, [id](Freezes* self) {
            end_early(self->freezes_.at(id), "the program that asked for it has gone");
            self->freezes_.erase(id);
          })};
}

void Freezes::on_reached(Freeze& freeze, Duration timeout, const Error* error) {
  if (error != nullptr) return end_early(freeze, error->what());
  log::info("froze {}", freeze.names);
  freeze.deadline.start(timeout);
  std::exchange(freeze.frozen, {})(nullptr);
}

void Freezes::end_early(Freeze& freeze, std::string_view why) {
  if (!std::exchange(freeze.standstill, nullptr)) return;
  freeze.deadline.cancel();
  freeze.ended_because = why;
  log::warning("thawed {}: {}", freeze.names, why);
  const Error failure(ECANCELED, "cannot freeze " + freeze.names, why);
  if (const Done frozen = std::exchange(freeze.frozen, {})) frozen(&failure);
}

void Freezes::thaw(const std::string& id) {
  const auto found = freezes_.find(id);
  if (found == freezes_.end())
    throw Error(ENOENT, "the daemon does not know it", "it must have been restarted");
  Freeze& freeze = found->second;
  if (freeze.frozen) end_early(freeze, "it was thawed before it had frozen");
  if (!freeze.standstill) throw Error(ECANCELED, "the daemon has thawed it", freeze.ended_because);
  freeze.standstill.reset();
  freeze.deadline.cancel();
  freeze.ended_because = "it was asked to";
  log::info("thawed {}", freeze.names);
}

void Freezes::thaw_all(std::string_view why) {
  for (auto& [id, freeze] : freezes_) end_early(freeze, why);
}

bool Freezes::is_frozen(const Volume& volume) const {
  return std::ranges::any_of(freezes_, [&](const auto& entry) {
    return entry.second.standstill && entry.second.volumes.contains(&volume);
  });
}

}  // namespace farblk
