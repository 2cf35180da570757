#include "daemon/exports/moves.h"

#include <algorithm>

namespace farblk {

void Moves::begin(const MoveRequest& request, const Done& done) {
  const std::string action = "cannot move " + printable(request.name);
  if (has_stopped_) throw Error(ESHUTDOWN, action, "the daemon is stopping");
  const ExportEntry& entry = runner_.intact(request.name, action);
  Volume& volume = *entry.exported->volume;
  refuse_if_moving(entry, action);
  if (entry.snapshot)
    throw Error(EINVAL, action, "it is a snapshot", "copy it with 'farblk backup'");
  if (!volume.is_writable()) {
    throw Error(EROFS, action, "it is read-only, so another program may be writing to it",
                "export it without 'ro' first");
  }
  if (!request.target.starts_with('/') && !is_address(request.target))
    throw Error(EINVAL, action, "its target must be an absolute path");
  if (const std::string error = volume.sync_error(); !error.empty())
    throw Error(EIO, action, "a sync has failed: " + error, "see 'farblk status'");
  if (entry.origin == ExportOrigin::store) parts_.store->require_taken();
  parts_.locks.lock({.name = request.name, .volume = &volume});  // Refuses beside a removal.

  Known& known = latest_[request.name];
  if (known.move && !known.move->report().has_ended())
    throw Error(EBUSY, action, "an earlier move has not ended", "try again in a moment");
  if (known.move) stuck_.push_back(std::move(known.move));
  known.of_export = entry.exported->meter;
  known.move = std::make_unique<Move>(parts_, entry, request, done);
  look();
}

void Moves::cancel(const std::string& name, const Done& done) {
  const std::string action = "cannot cancel the move of " + printable(name);
  parts_.table.existing(name, action);
  const auto report = report_on(name);
  if (!report || report->has_ended()) throw Error(ESRCH, action, "it is not being moved");
  Known& known = latest_.at(name);
  if (!known.move->cancel("an operator has asked for that"))
    throw Error(EBUSY, action, "it is just switching to its target");
  known.awaiting_end.push_back(done);
  look();
}

std::optional<MoveReport> Moves::report_on(const std::string& name) const {
  const auto known = latest_.find(name);
  const ExportEntry* entry = parts_.table.named(name);
  if (known == latest_.end() || entry == nullptr || !entry->exported ||
      entry->exported->meter != known->second.of_export.lock())
    return std::nullopt;
  return known->second.move->report();
}

void Moves::review() {
  for (const auto& [name, known] : latest_) {
    if (!known.move->is_of(parts_.table.named(name))) known.move->cancel("its export has gone");
  }
  look();
}

// One that is switching must go on: its clients would otherwise write to a storage that is not
// theirs.
void Moves::stop(std::function<void()> done) {
  has_stopped_ = true;
  stopped_ = std::move(done);
  for (const auto& [name, known] : latest_) {
    known.move->cancel("the daemon is stopping");
    known.move->stop_waiting_for_records();
  }
  look();
}

void Moves::look() {
  std::erase_if(stuck_, [](const auto& move) { return move->is_over(); });
  std::erase_if(latest_, [](const auto& one) {
    return one.second.move->is_over() && one.second.of_export.expired() &&
           one.second.awaiting_end.empty();
  });
  bool is_anyone_waiting = false;
  for (auto& [name, known] : latest_) {
    if (known.awaiting_end.empty()) continue;
    if (!known.move->report().has_ended()) {
      is_anyone_waiting = true;
      continue;
    }
    for (const Done& done : std::exchange(known.awaiting_end, {})) done(nullptr);
  }
  if (stopped_ && stuck_.empty() &&
      std::ranges::all_of(latest_, [](const auto& one) { return one.second.move->is_over(); }))
    return std::exchange(stopped_, {})();
  if (stopped_ || is_anyone_waiting) look_again_.start(std::chrono::milliseconds(10));
}

}  // namespace farblk
