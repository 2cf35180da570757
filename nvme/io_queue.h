// Carries out the commands of one I/O queue on a disk.
#pragma once

#include "nvme/error_log.h"
#include "nvme/queue.h"
#include "nvme/subsystem.h"

namespace farblk::nvme {

// Belongs to one worker's loop.
class IoQueue final : private Queue::Executor {
 public:
  // A command that has not started by then is handed back, since Linux gives it only 30 s.
  static constexpr std::chrono::seconds kLongestHold{20};

  struct Setup {
    Queue::Setup queue;
    std::uint16_t connect_id = 0, controller_id = 0;
    bool read_only = false;
    std::shared_ptr<ErrorLog> errors;
    std::shared_ptr<GatedDisk> disk;
    // The connection is closed and the disk idle. It must not destroy the queue at once.
    std::function<void()> ended;
  };
  IoQueue(SystemLoop& loop, Setup setup);

  void close();  // Now, and it forgets the commands that have not started.

 private:
  Status prepare(Command& command) override;
  void execute(Command& command) override;
  bool is_held_up(bool is_write) override;
  void on_failure(const Command& command, Status status) override;
  void on_giving_up() override;
  void on_closed() override { close(); }

  Geometry geometry() const;
  void trim_next_range(Command& command);
  void submit(Command& command);
  void on_done(Command& command);
  void on_tick();

  SystemLoop& loop_;
  Setup setup_;
  std::uint16_t id_;
  bool is_closed_ = false;
  // When the pool was first found full. A write that is sent again must not wait anew.
  std::optional<TimePoint> without_room_since_;
  TimePoint last_without_room_;
  Queue queue_;
  Timer tick_;
};

}  // namespace farblk::nvme
