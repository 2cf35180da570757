// One move of an export's disk to another storage: its steps, and what is undone if it fails.
#pragma once

#include "daemon/exports/export_change.h"
#include "daemon/volume/mirror.h"
#include "daemon/volume/move_target.h"

namespace farblk {

struct MoveRequest {
  std::string name, target;
  std::uint64_t bytes_per_second = 0;  // See Mirror.
  bool overwrites = false;
};

struct MoveReport {
  enum class State : std::uint8_t {
    preparing,
    copying,
    catching_up,
    switching,
    done,
    failed,
    cancelled
  };

  bool has_ended() const { return state >= State::done; }

  State state{};
  std::string target;
  std::uint64_t size = 0, copied_bytes = 0, left_bytes = 0;
  Duration pause{};  // That of the switch.
  std::optional<Error> failure;
};

// Control thread only. It holds no name while it copies, so that other commands go on.
class Move {
 public:
  // `started` learns whether the copy has begun.
  Move(const ExportParts& parts, const ExportEntry& entry, MoveRequest request, Done started);

  MoveReport report() const;
  bool is_of(const ExportEntry* entry) const;  // Or it has let go of its volume.
  // Returns false if it is too late for that.
  bool cancel(const std::string& why);
  void stop_waiting_for_records() { awaits_records_ = false; }
  bool is_over() const { return is_over_; }  // It has let go of everything, and can be destroyed.

 private:
  void plan();
  void refuse_target_of_others() const;
  void copy(const Done& next);
  void try_to_switch();
  void on_standstill(TimePoint since, const Error* error);
  void check_before_switch() const;
  void give_up_attempt();
  void switch_over();
  void end_copying(const Error* error);
  void leave_hanging_target();
  bool are_records_stored() const;
  void let_go_of_volume();
  void end(const Error* error);

  const ExportParts& parts_;
  const MoveRequest request_;
  std::shared_ptr<Volume> volume_;
  const bool keeps_allocated_;
  std::shared_ptr<MoveTarget> target_;
  std::shared_ptr<void> term_hold_;
  std::uint64_t term_ = 0, source_size_, failed_syncs_, foreign_writes_;
  std::optional<Mirror> mirror_;
  MoveReport report_;
  Done started_, copied_;
  std::optional<Error> cancellation_;
  bool may_have_switched_ = false, awaits_records_ = true, is_over_ = false;

  // An attempt to switch.
  NameLocks::Lock lock_;
  Standstills::Handle standstill_;
  TimePoint still_since_;
  unsigned attempts_ = 0;
  Timer patience_, leave_target_;
  Offloader target_calls_;

  Procedure steps_;
  Lifeline lifeline_;
};

}  // namespace farblk
