#include "core/loop/helpers.h"

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "core/log.h"
#include "core/thread.h"

namespace farblk {
namespace {

constexpr std::chrono::seconds kIdleLimit{5};

std::atomic<Helpers*> spare_helper = nullptr;

struct OwnedJob final : Helpers::Job {
  explicit OwnedJob(std::function<void()> call) : work(std::move(call)) {}
  void run() override {
    const std::unique_ptr<OwnedJob> self(this);
    work();
  }
  std::function<void()> work;
};

}  // namespace

struct Helpers::Crew : std::enable_shared_from_this<Crew> {
  // With the mutex held.
  void add_thread() {
    start_thread("farblk-helper", [self = shared_from_this()] { self->serve(); }).detach();
    ++threads;
  }

  void serve() {
    std::unique_lock lock(mutex);
    for (;;) {
      wakeup.wait_for(lock, kIdleLimit, [this] { return !queue.empty() || is_dismissed; });
      Job* job = queue.pop_front();
      if (job == nullptr && is_spare) continue;
      if (job == nullptr) break;
      lock.unlock();
      job->run();
      lock.lock();
      --open_jobs;
    }
    --threads;
  }

  std::mutex mutex;
  std::condition_variable wakeup;
  List<Job> queue;
  std::size_t most_threads = 0, threads = 0;
  std::size_t open_jobs = 0;  // Queued or running.
  bool is_dismissed = false, is_spare = false;
};

Helpers::Helpers(std::size_t most_threads) : crew_(std::make_shared<Crew>()) {
  crew_->most_threads = most_threads;
}

Helpers::~Helpers() {
  const std::lock_guard lock(crew_->mutex);
  crew_->is_dismissed = true;
  crew_->wakeup.notify_all();
}

void Helpers::submit(Job& job) {
  const std::shared_ptr<Crew> crew = crew_;  // Once the job has run, this object may be gone.
  std::unique_lock lock(crew->mutex);
  try {
    if (crew->threads <= crew->open_jobs && crew->threads < crew->most_threads) crew->add_thread();
  } catch (const Error& error) {
    if (crew->threads == 0 && spare_helper == nullptr) throw;
    log::warning("{}", error.what());
    if (crew->threads == 0) {
      lock.unlock();
      return spare_helper.load()->submit(job);
    }
  }
  ++crew->open_jobs;
  crew->queue.push_back(job);
  lock.unlock();
  crew->wakeup.notify_one();
}

void Helpers::submit(std::function<void()> work) {
  auto job = std::make_unique<OwnedJob>(std::move(work));
  submit(*job);
  static_cast<void>(job.release());  // NOLINT(bugprone-unused-return-value): it deletes itself.
}

void Helpers::keep_spare_thread() {
  static std::once_flag once;
  std::call_once(once, [] {
    auto spare = std::make_unique<Helpers>(1);
    const std::lock_guard lock(spare->crew_->mutex);
    spare->crew_->is_spare = true;
    spare->crew_->add_thread();
    spare_helper = spare.release();  // Never freed: threads may need it during exit.
  });
}

}  // namespace farblk
