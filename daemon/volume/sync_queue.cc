#include "daemon/volume/sync_queue.h"

#include "core/log.h"
#include "core/pool.h"
#include "core/text.h"

namespace farblk {

class SyncQueue::DurableDisk final : public Disk {
 public:
  DurableDisk(SyncQueue& queue, EventLoop& loop, std::unique_ptr<Disk> view)
      : queue_(queue), loop_(loop), answer_(loop, [this] { answer(); }), view_(std::move(view)) {
    sync_.disk = this;
    sync_.kind = IoKind::flush;
    sync_.done = [](Io& io) { static_cast<Inner&>(io).disk->queue_.on_synced(io.error); };
  }

  Geometry geometry() const override { return view_->geometry(); }
  Arena* arena() override { return view_->arena(); }

  void submit(Io& io) override {
    if (io.kind == IoKind::flush) {
      queue_.request_sync(*this, io);
    } else if (io.fua && modifies(io.kind)) {
      modify_then_sync(io);
    } else {
      view_->submit(io);
    }
  }

  // These two may be called on any thread.
  void start_sync() {
    if (loop_.is_this_thread()) {
      view_->submit(sync_);
    } else {
      loop_.post([this] { view_->submit(sync_); });
    }
  }

  void on_covered(int result) {
    const bool answer_is_due = !synced_.empty();
    for (Io& io : covered) io.error = result;
    synced_.splice(covered);
    if (answer_is_due) return;
    if (loop_.is_this_thread()) {
      answer_.schedule();
    } else {
      loop_.post([this] { answer(); });
    }
  }

  List<Io> waiting, covered;  // Under the queue's mutex, like synced_.

 private:
  struct Inner : Io {
    DurableDisk* disk = nullptr;
    Io* outer = nullptr;
  };

  void modify_then_sync(Io& io) {
    Inner& inner = inners_.take();
    inner.disk = this;
    inner.outer = &io;
    inner.kind = io.kind;
    inner.no_hole = io.no_hole;
    inner.fast_only = io.fast_only;
    inner.offset = io.offset;
    inner.length = io.length;
    inner.data = io.data;
    inner.done = [](Io& done) {
      static_cast<Inner&>(done).disk->on_modified(static_cast<Inner&>(done));
    };
    view_->submit(inner);
  }

  void on_modified(Inner& inner) {
    inners_.give_back(inner);
    if (inner.error != 0) {
      inner.outer->finish(inner.error);
    } else {
      queue_.request_sync(*this, *inner.outer);
    }
  }

  void answer() {
    List<Io> due;
    {
      const std::lock_guard lock(queue_.mutex_);
      due.splice(synced_);
    }
    while (Io* io = due.pop_front()) io->done(*io);
  }

  SyncQueue& queue_;
  EventLoop& loop_;
  List<Io> synced_;
  Task answer_;
  Inner sync_;
  Pool<Inner> inners_;
  std::unique_ptr<Disk> view_;
};

SyncQueue::SyncQueue(StateStore& store, std::string disk_id)
    : store_(store), disk_id_(std::move(disk_id)) {
  load_error();
}

void SyncQueue::load_error() {
  const std::lock_guard lock(record_mutex_);
  const auto stored = error_ == 0 ? store_.load(record_name(disk_id_)) : std::nullopt;
  if (!stored) return;
  const std::uint64_t code = stored->number("errno");
  if (code == 0 || code > kMaxStatus) stored->reject("its error number is out of range");
  error_ = static_cast<int>(code);
  log::error("disk {}: a sync once failed ({}), so every flush fails until the error is cleared",
             disk_id_, errno_text(error_));
}

std::unique_ptr<Disk> SyncQueue::make_durable(EventLoop& loop, std::unique_ptr<Disk> view) {
  return std::make_unique<DurableDisk>(*this, loop, std::move(view));
}

void SyncQueue::request_sync(DurableDisk& disk, Io& io) {
  std::unique_lock lock(mutex_);
  if (disk.waiting.empty()) waiting_.push_back(&disk);
  disk.waiting.push_back(io);
  if (covered_.empty()) start_next(std::move(lock));
}

void SyncQueue::start_next(std::unique_lock<std::mutex> lock) {
  covered_.swap(waiting_);
  if (covered_.empty()) return;
  for (DurableDisk* disk : covered_) disk->covered.splice(disk->waiting);
  DurableDisk* leader = covered_.front();
  lock.unlock();
  leader->start_sync();
}

void SyncQueue::on_synced(int result) {
  // Before any answer, so that a restart cannot make a later flush succeed.
  if (result != 0) record(result);
  const int outcome = result != 0 ? result : error_.load();
  std::unique_lock lock(mutex_);
  for (DurableDisk* disk : covered_) disk->on_covered(outcome);
  covered_.clear();
  start_next(std::move(lock));
}

void SyncQueue::record(int error) {
  const std::lock_guard lock(record_mutex_);
  if (error_ == 0) {
    error_ = error;
    log::error(
        "disk {}: a sync failed ({}), so writes may be lost; every flush fails until you "
        "have checked the data and cleared the error",
        disk_id_, errno_text(error));
  } else if (error_is_stored_) {
    return;
  }
  StateRecord state;
  state.set("disk", disk_id_);
  state.set("errno", error_);
  try {
    store_.save(record_name(disk_id_), state);
    error_is_stored_ = true;
  } catch (const Error& failure) {
    log::error("disk {}: a restart will forget the failed sync: {}", disk_id_, failure.what());
  }
}

void SyncQueue::clear_error() {
  const std::lock_guard lock(record_mutex_);
  store_.remove(record_name(disk_id_));
  error_ = 0;
  error_is_stored_ = false;
}

std::string SyncQueue::record_name(const std::string& disk_id) {
  return to_file_name(disk_id) + ".sync-error";
}

}  // namespace farblk
