// The moves of a daemon's exports: those that are under way, and how the last one of each has
// ended.
#pragma once

#include "daemon/exports/change_runner.h"
#include "daemon/exports/move.h"

namespace farblk {

// Control thread only.
class Moves {
 public:
  Moves(const ExportParts& parts, ChangeRunner& runner)
      : parts_(parts), runner_(runner), look_again_(parts.control, [this] { look(); }) {}

  // Both throw, or call `done` later: when the copy has begun, and when the move has ended.
  void begin(const MoveRequest& request, const Done& done);
  void cancel(const std::string& name, const Done& done);
  std::optional<MoveReport> report_on(const std::string& name) const;

  void review();  // After a change of the table.
  void stop(std::function<void()> done);

 private:
  struct Known {
    std::unique_ptr<Move> move;
    std::weak_ptr<const DiskMeter> of_export;  // Another export may get the name.
    std::vector<Done> awaiting_end;
  };

  void look();

  const ExportParts& parts_;
  ChangeRunner& runner_;
  std::map<std::string, Known> latest_;
  std::vector<std::unique_ptr<Move>> stuck_;  // They have ended, but their targets hang.
  bool has_stopped_ = false;
  std::function<void()> stopped_;
  Timer look_again_;
};

}  // namespace farblk
