// The one place where writes are held back and waited for. Closing an export, evicting a writer,
// outliving a dead NBD connection, a snapshot and a freeze all go through it.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "block/completer.h"
#include "block/request_watch.h"
#include "block/room_line.h"
#include "core/loop/lifeline.h"
#include "core/pool.h"

namespace farblk {

class GatedDisk;
class ThrottledDisk;

// One per volume, shared by all threads. While it is open, a write pays one atomic load for it.
// It must outlive its views and holds.
class Gate {
 public:
  // The gate stays closed for as long as a copy of this exists.
  using Hold = std::shared_ptr<void>;

  // Holds new writes on every view. `drained` runs on `loop` when the started ones have ended.
  // That means something only if the hold is still there by then.
  [[nodiscard]] Hold quiesce(EventLoop& loop, std::function<void()> drained);

  std::optional<TimePoint> oldest_request() const;                // When it came, on any view.
  bool take_write_mark() { return write_mark_.exchange(false); }  // Whether any has ended since.
  void set_write_mark() { write_mark_ = true; }  // For a write that has passed the gate by.
  bool is_closed() const { return is_closed_; }
  bool has_writes_without_room() const { return writes_without_room_ != 0; }

 private:
  friend class GatedDisk;
  void on_change();  // With the mutex held.

  std::atomic<bool> is_closed_ = false, write_mark_ = false;
  std::atomic<std::size_t> writes_without_room_ = 0;
  mutable std::mutex mutex_;
  std::size_t holds_ = 0;
  std::vector<GatedDisk*> line_;  // Those that hold the others back. The first may write.
  std::vector<GatedDisk*> views_;
  std::vector<GatedDisk*> awaiting_change_;
};

// One user's view of a volume, behind its gate. A "write" here is any request that modifies. Writes
// that cannot start are held, in order. Other requests always pass. A write that waits for room in
// a full pool counts as not started, so that nobody has to wait for it.
class GatedDisk final : public Disk {
 public:
  GatedDisk(EventLoop& loop, std::shared_ptr<Disk> disk, Gate& gate);
  // What a limit delays has not started, so nobody has to wait for it to be let through.
  GatedDisk(EventLoop& loop, const std::shared_ptr<ThrottledDisk>& disk, Gate& gate);
  ~GatedDisk() override;

  Geometry geometry() const override { return disk_->geometry(); }
  Arena* arena() override { return disk_->arena(); }
  void submit(Io& io) override;

  void report_slow_requests(Duration limit, std::string label) {
    watch_.report_after(limit, std::move(label));
  }
  // Without one, a write that finds no room fails at once.
  void set_room_policy(RoomLine::Policy policy) { room_line_.set_policy(std::move(policy)); }
  // See ThrottledDisk.
  void exempt_replay_from_limit();
  // For requests whose answers nobody can receive: those that have not started fail with ECANCELED.
  void cancel_unstarted(const IoTest& is_meant) { fail_unstarted(ECANCELED, is_meant); }
  IoTest is_abandoned;  // Optional. Such a write does not wait for room.

  // Holds this view's own writes, or lets them go.
  void set_paused(bool paused);
  // Whether neither a pause nor the gate stands in the way of a write. After a no, or a yes from
  // lacks_room(), `on_writable` is called when that may have changed.
  bool may_write() { return !paused_ && (!gate_.is_closed_.load() || is_first_in_line()); }
  std::function<void()> on_writable;

  // Writes also wait for permit_writes(). `ask` is called when one waits for nothing else.
  void require_permit(std::function<void()> ask) {
    ask_permit_ = std::move(ask);
    uses_permit_ = true;
    has_permit_ = false;
  }
  void permit_writes();
  // If it has had no write since the last call. Returns whether it is without a permit and a write.
  bool revoke_idle_permit();
  void deny_permit(int error);  // Fails the unstarted writes. The next one asks again.
  // Fails the unstarted writes and all later ones, with `error` unless the view is closed already.
  // `ended`, if any, runs when no write is left, perhaps inside this call.
  void refuse_writes(int error, std::function<void()> ended = {});
  // Its user has lost the right to the disk, and is to be cut off. The front-end may set it.
  std::function<void()> on_withdrawn;

  // For a user who has left: keeps all other views from starting a write. Otherwise one of this
  // view's last writes could land on top of the retry that the user sends elsewhere.
  // Until it has its permit, it holds only views that use one too: it may have no right to the
  // disk.
  void hold_others();
  void release_others();

  bool is_at_its_limit() const;  // A further request would have to wait behind others.
  bool has_writes() const { return started_writes_ != 0 || !held_.empty() || !room_line_.empty(); }
  bool lacks_room() const { return writes_without_room_ != 0; }
  bool is_idle() const { return passages_.in_use() == 0; }
  // Refuses writes and what has not started with ECANCELED, and calls `done` from the loop once
  // the view is idle. The view may be destroyed from there.
  void close(std::function<void()> done);

 private:
  friend Gate;
  friend Relay<GatedDisk>;
  struct Passage : Relay<GatedDisk> {
    RequestWatch::Entry age;
    bool is_held = false;
    bool lacks_room = false;  // From its first attempt that found none, until it ends.
  };

  void after_started_writes(std::function<void()> work);
  void admit_write(Passage& passage);
  bool waits_for_room(Passage& passage);
  void stop_waiting_for_room(Passage& passage);
  bool is_first_in_line();
  bool may_start_write();
  void leave_hold(Passage& passage);
  void start(Passage& passage);
  void fail(Passage& passage, int error);
  void fail_unstarted(int error, const IoTest& is_meant);
  void on_done(Passage& passage);
  std::string_view locate(const RequestWatch::Entry& entry);
  void start_held_writes();
  void start_held_writes_soon();  // Any thread.
  void report_if_closed();

  EventLoop& loop_;
  Gate& gate_;
  Lifeline lifeline_;
  bool paused_ = false, holds_others_ = false;
  std::function<void()> ask_permit_;
  bool uses_permit_ = false, has_asked_ = false, has_had_write_ = false;
  std::atomic<bool> has_permit_ = true;  // Other views read it.
  int refusal_ = 0;
  List<Passage> held_;
  std::size_t started_writes_ = 0, writes_without_room_ = 0;
  RoomLine room_line_;
  std::vector<std::function<void()>> awaiting_writes_;
  std::function<void()> closed_;
  Completer completer_;
  RequestWatch watch_;
  Pool<Passage> passages_;
  std::shared_ptr<Disk> disk_;
  ThrottledDisk* throttled_ = nullptr;  // The same, if it is one.
};

}  // namespace farblk
