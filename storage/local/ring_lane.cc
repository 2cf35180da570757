#include "storage/local/ring_lane.h"

#include "core/log.h"
#include "core/loop/worker.h"

namespace farblk {
namespace {
constexpr std::chrono::seconds kRingIdleCheck{5};
// So that the thread can begin while the loop is still taking requests.
constexpr std::size_t kLongestRingBatch = 8;
}  // namespace

struct RingLane::Thread {
  explicit Thread(RingLane& lane)
      : return_batch(worker.loop(), [this, &lane] { lane.returns_.send(ended); }),
        ring(UringLoop::of(worker.loop()), lane.file_,
             [this](FileJob& job) {
               ended.push_back(job);
               return_batch.schedule();
             }),
        arrivals(worker.loop(), [this](FileJob& job) {
          ring.submit(job);
          // So that the device works on the first requests while we prepare the rest.
          constexpr unsigned kPerSubmission = 8;
          if (++submitted % kPerSubmission == 0) UringLoop::of(worker.loop()).submit_now();
        }) {
    UringLoop& own = UringLoop::of(worker.loop());
    own.post([&own, limit = lane.loop_.poll_limit()] {
      own.set_poll_limit(limit);
      own.allow_blocking();
    });
  }
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() { worker.stop(); }

  Worker worker{"farblkd-disk"};
  unsigned submitted = 0;
  List<FileJob> ended;
  Task return_batch;
  FileRing ring;
  Handover<FileJob> arrivals;
};

RingLane::RingLane(UringLoop& loop, int file)
    : loop_(loop),
      file_(file),
      returns_(loop, [this](FileJob& job) { on_returned(job); }),
      send_batch_(loop, [this] { send_batch(); }),
      idle_check_(loop, [this] { stop_if_idle(); }) {}

RingLane::~RingLane() = default;

void RingLane::submit(FileJob& job) {
  ++open_jobs_;
  batch_.push_back(job);
  ++batch_size_ < kLongestRingBatch ? send_batch_.schedule() : send_batch();
}

void RingLane::send_batch() {
  was_used_ = true;
  batch_size_ = 0;
  try {
    if (!thread_) thread_ = std::make_unique<Thread>(*this);
  } catch (const Error& error) {
    log::warning("a disk is served more slowly: {}", error.what());
    for (FileJob& job : batch_) job.error = EAGAIN;
    return returns_.send(batch_);
  }
  if (!idle_check_.is_running()) idle_check_.start(kRingIdleCheck);
  thread_->arrivals.send(batch_);
}

void RingLane::on_returned(FileJob& job) {
  --open_jobs_;
  job.finish();
}

void RingLane::stop_if_idle() {
  if (std::exchange(was_used_, false) || open_jobs_ != 0) return idle_check_.start(kRingIdleCheck);
  thread_.reset();
}

}  // namespace farblk
