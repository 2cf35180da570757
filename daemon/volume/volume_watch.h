// Looks at each volume's disk in turn: how much room its pool has, and whether another program
// writes to it. Control thread only. A disk that hangs holds up the others for a moment, once.
#pragma once

#include <list>

#include "daemon/volume/volume.h"
#include "storage/managed_storage.h"

namespace farblk {

class VolumeWatch {
 public:
  VolumeWatch(EventLoop& control, std::shared_ptr<Helpers> helpers);

  // It does not keep the volume open. `name` is for the log.
  void add(const std::shared_ptr<Volume>& volume, std::string name);
  void stop();

 private:
  struct Reading {
    std::optional<Space> space;
    std::string write_stamp;
  };
  struct Subject {
    std::weak_ptr<Volume> volume;
    std::string name;
    bool is_being_read = false;
    bool is_in_doubt = false;  // Its stamp has changed although it was quiet.
    int quiet_readings = 0;    // In a row, with no write of ours and the same shape.
    std::string write_stamp;
    std::pair<std::uint64_t, bool> shape;  // Its size, and whether it has writers.
    std::uint64_t free_when_full = 0;
  };

  void go_on();
  void start_reading(Subject& subject);
  void note_writes(Subject& subject, Volume& volume, const std::string& stamp);
  void end_round();
  void judge_room(Subject& subject, Volume& volume, std::uint64_t demand_on_pool);

  EventLoop& control_;
  std::list<Subject> subjects_;
  std::list<Subject>::iterator next_ = subjects_.end();
  const Subject* awaited_ = nullptr;
  std::optional<TimePoint> round_began_at_;
  Timer go_on_;
  Offloader readers_;
};

}  // namespace farblk
