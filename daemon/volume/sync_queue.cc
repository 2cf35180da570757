#include "daemon/volume/sync_queue.h"

#include "core/log.h"
#include "core/pool.h"
#include "core/text.h"

namespace farblk {

class SyncQueue::DurableDisk final : public Disk {
 public:
  DurableDisk(SyncQueue& queue, EventLoop& loop, std::shared_ptr<Disk> view)
      : queue_(queue), loop_(loop), answer_(loop, [this] { answer(); }), view_(std::move(view)) {
    sync_.queue = &queue;
    sync_.kind = IoKind::flush;
    sync_.done = [](Io& io) { static_cast<Sync&>(io).queue->on_synced(io.error); };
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
  friend Relay<DurableDisk>;
  struct Sync : Io {
    SyncQueue* queue = nullptr;
  };

  void modify_then_sync(Io& io) {
    Relay<DurableDisk>& relay = relays_.take();
    relay.stand_in_for(io, *this);
    relay.fua = false;
    view_->submit(relay);
  }

  void on_done(Relay<DurableDisk>& relay) {
    relays_.give_back(relay);
    if (relay.error != 0) {
      relay.original->finish(relay.error);
    } else {
      queue_.request_sync(*this, *relay.original);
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
  Sync sync_;
  Pool<Relay<DurableDisk>> relays_;
  std::shared_ptr<Disk> view_;
};

SyncQueue::SyncQueue(EventLoop& control, std::shared_ptr<StateFiles> files, std::string disk_id)
    : control_(control),
      disk_id_(std::move(disk_id)),
      record_(control, std::move(files), record_name(disk_id_)),
      store_again_(control, [this] { store_error([] {}); }) {}

void SyncQueue::load_error(const std::optional<StateRecord>& stored) {
  if (!stored || error_ != 0) return;
  const std::uint64_t code = stored->number("errno");
  if (code == 0 || code > kMaxStatus) stored->reject("its error number is out of range");
  error_ = static_cast<int>(code);
  log::error("disk {}: a sync once failed ({}), so every flush fails until the error is cleared",
             disk_id_, errno_text(error_));
}

std::shared_ptr<Disk> SyncQueue::make_durable(EventLoop& loop, std::shared_ptr<Disk> view) {
  return std::make_shared<DurableDisk>(*this, loop, std::move(view));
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
  if (result == 0) return answer_covered(error_);
  // The queue lives on meanwhile, since the flushes that it covers have not been answered.
  control_.post([this, result] { record_then_answer(result); });
}

void SyncQueue::answer_covered(int result) {
  std::unique_lock lock(mutex_);
  for (DurableDisk* disk : covered_) disk->on_covered(result);
  covered_.clear();
  start_next(std::move(lock));
}

// In this order, so that nobody who has seen a flush fail can see a later one succeed, even if the
// daemon is restarted in between.
void SyncQueue::record_then_answer(int error) {
  ++failures_;
  if (error_ == 0) {
    error_ = error;
    log::error(
        "disk {}: a sync failed ({}), so writes may be lost; every flush fails until you "
        "have checked the data and cleared the error",
        disk_id_, errno_text(error));
  }
  store_error([this, error] { answer_covered(error); });
}

// The state directory may well be in the filesystem that has just run full.
void SyncQueue::store_error(const std::function<void()>& ended) {
  StateRecord state;
  state.set("disk", disk_id_);
  state.set("errno", error_);
  if (error_ == 0 || record_.holds(state)) return ended();
  record_.save(std::move(state), [this, ended](const Error* failure) {
    if (failure != nullptr) {
      log::error("disk {}: until its failed sync is stored, a restart would forget it: {}",
                 disk_id_, failure->what());
      store_again_.start(std::chrono::seconds(1));
    }
    ended();
  });
}

void SyncQueue::clear_error(Done done) {
  store_again_.cancel();
  record_.remove([this, known = failures_, done = std::move(done)](const Error* error) {
    // A failure that came meanwhile is news to the operator, and stays.
    if (error == nullptr && failures_ == known) error_ = 0;
    if (error_ != 0) store_again_.start({});
    done(error);
  });
}

std::string SyncQueue::record_name(const std::string& disk_id) {
  return to_file_name(disk_id) + ".sync-error";
}

}  // namespace farblk
