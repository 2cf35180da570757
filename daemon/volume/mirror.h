// Keeps copying a volume that is in use to another storage, until that is nearly up to date.
//
// It works in rounds, each of which copies what has changed during the last. No client's request
// ever goes to the target, so a target that is slow, full or dead is not their problem.
#pragma once

#include "block/call.h"
#include "block/disk_copy.h"
#include "daemon/volume/volume.h"
#include "daemon/volume/write_brake.h"

namespace farblk {

// Control thread only. Destroy it only after stop(), once it is idle, and not from an event.
class Mirror {
 public:
  struct Options {
    std::uint64_t bytes_per_second = 0;  // With 0, it takes a fifth of the time while clients work.
    bool is_target_blank = false, keeps_allocated = false;
  };
  struct Events {
    std::function<void()> is_close;  // After each round that a standstill could have afforded.
    std::function<void(const Error&)> failed;  // It has stopped.
  };

  Mirror(EventLoop& loop, std::shared_ptr<Volume> volume, Storage& target, Options options,
         Events events);

  // In a standstill. `done` runs when the target has all, durably.
  void finish(std::function<void()> done);
  void carry_on();  // The standstill has been given up.
  // It lets go of the volume as soon as it can, whatever the target does.
  void stop();
  bool is_idle() const { return !source_ && copy_.is_idle() && !target_call_.is_running(); }

  std::uint64_t bytes_copied() const { return copy_.bytes_copied(); }
  std::uint64_t bytes_left() const;  // Holes that it has not come to yet count too.
  bool is_catching_up() const { return urgency_ != 0; }

 private:
  // All that keeps the volume open.
  struct Origin {
    Origin(EventLoop& loop, std::shared_ptr<Volume> its_volume);

    std::shared_ptr<Volume> volume;
    std::shared_ptr<ManagedStorage> storage;
    std::unique_ptr<Disk> reads;
    std::shared_ptr<Disk> flushes;  // Through the sync queue, which must learn of a failure.
    WriteBrake brake;
  };

  WriteTracker& tracker() const { return source_->volume->stack().tracker(); }
  bool is_busy() const;
  void on_request_ended();
  bool has_failed();
  void take_step();
  bool start_batch();
  void look_for_holes(ByteRange range);
  void flush(bool source_too);
  void rest();
  void end_round();
  void begin_round();

  EventLoop& loop_;
  Options options_;
  Events events_;
  std::unique_ptr<Origin> source_;
  std::unique_ptr<Disk> target_;
  DiskCopy copy_;
  Call source_call_, target_call_;
  bool has_stopped_ = false;
  // 0 keeps to the rate, 1 copies at full speed, and more slows the writers down.
  unsigned urgency_ = 0;

  // The round.
  std::uint64_t position_ = 0, holes_known_until_ = 0;
  bool is_first_round_ = true, is_final_round_ = false, is_flushing_for_end_ = false;
  TimePoint round_began_at_, step_began_at_;
  Duration last_round_ = Duration::max();
  std::uint64_t copied_before_step_ = 0, copied_before_flush_ = 0;
  bool are_clients_busy_ = true;

  std::function<void()> finished_;
  Timer next_step_;
};

}  // namespace farblk
