#include "daemon/exports/name_locks.h"

#include <algorithm>

#include "core/text.h"

namespace farblk {
namespace {

bool covers(const NameLocks::Scope& scope, const std::string& name) {
  return name == scope.name || (scope.covers_snapshots && name.starts_with(scope.name + "@"));
}

}  // namespace

void NameLocks::check(const Scope& wanted) const {
  for (const Scope& held : scopes_) {
    const bool clashes_in_volume = held.volume != nullptr && held.volume == wanted.volume &&
                                   (held.has_volume_alone || wanted.has_volume_alone);
    if (&held == &wanted ||
        !(covers(held, wanted.name) || covers(wanted, held.name) || clashes_in_volume)) {
      continue;
    }
    throw Error(
        EBUSY, "cannot change " + printable(wanted.name),
        "another command is at work on " + (held.name == wanted.name ? "it" : printable(held.name)),
        "try again when that has ended");
  }
}

NameLocks::Lock NameLocks::lock(Scope scope) {
  check(scope);
  const auto place = scopes_.insert(scopes_.end(), std::move(scope));
  return {&*place, [this, place](Scope*) {
            scopes_.erase(place);
            on_release_();
          }};
}

void NameLocks::add_volume(const Lock& lock, const Volume& volume) {
  lock->volume = &volume;
  check(*lock);
}

bool NameLocks::is_locked(const std::string& name) const {
  return std::ranges::count(scopes_, name, &Scope::name) != 0;
}

bool NameLocks::is_any_snapshot_locked(const std::string& name) const {
  return std::ranges::any_of(scopes_,
                             [&](const Scope& held) { return held.name.starts_with(name + "@"); });
}

bool NameLocks::keeps_users_out(const std::string& name, const Volume* volume) const {
  return std::ranges::any_of(scopes_, [&](const Scope& held) {
    const bool has_volume = held.has_volume_alone && volume != nullptr && held.volume == volume;
    return (held.keeps_users_out && (held.name == name || has_volume)) ||
           (held.keeps_users_of_snapshots_out && covers(held, name));
  });
}

std::vector<std::string> NameLocks::new_files() const {
  std::vector<std::string> files;
  for (const Scope& held : scopes_) {
    if (!held.new_file.empty()) files.push_back(held.new_file);
  }
  return files;
}

}  // namespace farblk
