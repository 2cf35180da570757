#include "daemon/volume/sync_queue.h"

#include "core/log.h"
#include "core/pool.h"
#include "core/text.h"

namespace farblk {

class SyncQueue::DurableDisk final : public Disk {
 public:
  DurableDisk(SyncQueue& queue, EventLoop& loop, std::unique_ptr<Disk> view)
      : queue_(queue), loop_(loop), answer_(loop, [this] { answer(); }), view_(std::move(view)) {}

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
  void start_sync(Sync& sync) {
    if (loop_.is_this_thread()) {
      view_->submit(sync);
    } else {
      loop_.post([this, &sync] { view_->submit(sync); });
    }
  }

  void on_covered(std::size_t lane, int result) {
    const bool answer_is_due = !synced_.empty();
    for (Io& io : covered[lane]) io.error = result;
    synced_.splice(covered[lane]);
    if (answer_is_due) return;
    if (loop_.is_this_thread()) {
      answer_.schedule();
    } else {
      loop_.post([this] { answer(); });
    }
  }

  // Under the queue's mutex, like synced_.
  List<Io> waiting;
  std::array<List<Io>, kMostSyncLanes> covered;

 private:
  friend Relay<DurableDisk>;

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
  Pool<Relay<DurableDisk>> relays_;
  std::unique_ptr<Disk> view_;
};

SyncQueue::SyncQueue(EventLoop& control, std::shared_ptr<StateStore> store, std::string disk_id,
                     std::function<std::size_t()> count_lanes)
    : control_(control),
      count_lanes_(std::move(count_lanes)),
      disk_id_(std::move(disk_id)),
      record_(control, std::move(store), record_name(disk_id_)) {
  for (Sync& sync : lanes_) {
    sync.queue = this;
    sync.kind = IoKind::flush;
    sync.sync_lane = &sync - lanes_.data();
    sync.done = [](Io& io) { static_cast<Sync&>(io).queue->on_synced(static_cast<Sync&>(io)); };
  }
}

void SyncQueue::load_error(const std::optional<StateRecord>& stored) {
  if (!stored || error_ != 0) return;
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
  start_next(std::move(lock));
}

SyncQueue::Sync* SyncQueue::free_lane() {
  if (only_lane_ != nullptr) return unanswered_.empty() ? only_lane_ : nullptr;
  if (unanswered_.empty()) return lanes_.data();
  for (Sync& sync : std::span(lanes_).first(count_lanes_())) {
    if (sync.covered.empty()) return &sync;
  }
  return nullptr;
}

void SyncQueue::start_next(std::unique_lock<std::mutex> lock) {
  Sync* sync = waiting_.empty() ? nullptr : free_lane();
  if (sync == nullptr) return;
  sync->has_ended = false;
  sync->covered.swap(waiting_);
  for (DurableDisk* disk : sync->covered) disk->covered[sync->sync_lane].splice(disk->waiting);
  unanswered_.push_back(sync);
  DurableDisk* leader = sync->covered.front();
  lock.unlock();
  leader->start_sync(*sync);
}

void SyncQueue::on_synced(Sync& sync) {
  if (sync.error == 0) return answer_in_order(sync);
  // The queue lives on meanwhile, since the flushes that it covers have not been answered.
  control_.post([this, &sync] { record_then_answer(sync); });
}

void SyncQueue::answer_in_order(Sync& sync) {
  std::unique_lock lock(mutex_);
  sync.has_ended = true;
  if (sync.error != 0 && only_lane_ == nullptr) only_lane_ = &sync;
  while (!unanswered_.empty() && unanswered_.front()->has_ended) {
    Sync& oldest = *unanswered_.front();
    unanswered_.erase(unanswered_.begin());
    const int result = oldest.error != 0 ? oldest.error : error_.load();
    for (DurableDisk* disk : oldest.covered) disk->on_covered(oldest.sync_lane, result);
    oldest.covered.clear();
  }
  start_next(std::move(lock));
}

// In this order, so that nobody who has seen a flush fail can see a later one succeed, even if the
// daemon is restarted in between.
void SyncQueue::record_then_answer(Sync& sync) {
  const int error = sync.error;
  ++failures_;
  if (error_ == 0) {
    error_ = error;
    log::error(
        "disk {}: a sync failed ({}), so writes may be lost; every flush fails until you "
        "have checked the data and cleared the error",
        disk_id_, errno_text(error));
  }
  StateRecord state;
  state.set("disk", disk_id_);
  state.set("errno", error_);
  if (record_.holds(state)) return answer_in_order(sync);
  record_.save(std::move(state), [this, &sync](const Error* failure) {
    if (failure != nullptr) {
      log::error("disk {}: a restart will forget the failed sync: {}", disk_id_, failure->what());
    }
    answer_in_order(sync);
  });
}

void SyncQueue::clear_error(Done done) {
  record_.remove([this, known = failures_, done = std::move(done)](const Error* error) {
    // A failure that came meanwhile is news to the operator, and stays.
    if (error == nullptr && failures_ == known) error_ = 0;
    done(error);
  });
}

std::string SyncQueue::record_name(const std::string& disk_id) {
  return to_file_name(disk_id) + ".sync-error";
}

}  // namespace farblk
