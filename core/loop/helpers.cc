#include "core/loop/helpers.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/log.h"
#include "core/thread.h"

namespace farblk {
namespace {

struct OwnedJob final : Helpers::Job {
  explicit OwnedJob(std::function<void()> call) : work(std::move(call)) {}
  void run() override {
    const std::unique_ptr<OwnedJob> self(this);
    work();
  }
  std::function<void()> work;
};

}  // namespace

struct Helpers::Share {
  void serve() {
    std::unique_lock lock(mutex);
    while (Job* job = queue.pop_front()) {
      lock.unlock();
      job->run();
      lock.lock();
      --open_jobs;
    }
    --threads;
  }

  std::mutex mutex;
  List<Job> queue;
  std::size_t most_threads = 0, threads = 0;
  std::size_t open_jobs = 0;  // Queued or running.
};

// The threads of all shares. It has only as many as have lately been needed at the same time.
class Helpers::Threads {
 public:
  static Threads& all() {
    static auto* const threads = new Threads;  // Never destroyed: they may run on during exit.
    return *threads;
  }

  using Wakeup = std::shared_ptr<std::condition_variable>;

  // Returns what to notify, if anything. Throws if no thread is idle, and none can be started.
  Wakeup lend(const std::shared_ptr<Share>& share) {
    std::unique_lock lock(mutex_);
    if (Idler* idler = idle_.pop_front()) {
      idler->share = share;
      return idler->wakeup;
    }
    lock.unlock();
    start_thread(kName, [this, first = share]() mutable { work(std::move(first)); }).detach();
    return nullptr;
  }

  bool lend_spare(const std::shared_ptr<Share>& share) {
    const std::lock_guard lock(mutex_);
    if (has_spare_) starved_.push_back(share);
    starving_.notify_one();
    return has_spare_;
  }

  void keep_spare() {
    const std::lock_guard lock(mutex_);
    if (!has_spare_) start_thread(kName, [this] { serve_starved(); }).detach();
    has_spare_ = true;
  }

 private:
  static constexpr const char* kName = "farblk-helper";
  static constexpr std::chrono::seconds kIdleLimit{5};
  // Or a regular chore would keep a thread for ever, and with it the io_uring of an earlier job.
  static constexpr std::chrono::seconds kWorkingLife{10};

  struct Idler : ListNode {
    std::shared_ptr<Share> share;
    Wakeup wakeup = std::make_shared<std::condition_variable>();
  };

  void work(std::shared_ptr<Share> first) {
    Idler self;
    self.share = std::move(first);
    for (const auto retirement = std::chrono::steady_clock::now() + kWorkingLife;;) {
      std::exchange(self.share, nullptr)->serve();
      if (std::chrono::steady_clock::now() > retirement) return;
      std::unique_lock lock(mutex_);
      idle_.push_front(self);  // The latest is used first, so that the others can end.
      if (!self.wakeup->wait_for(lock, kIdleLimit, [&] { return self.share != nullptr; }))
        return self.unlink();
    }
  }

  [[noreturn]] void serve_starved() {
    for (;;) {
      std::unique_lock lock(mutex_);
      starving_.wait(lock, [this] { return !starved_.empty(); });
      const std::shared_ptr<Share> share = std::move(starved_.front());
      starved_.pop_front();
      lock.unlock();
      share->serve();
    }
  }

  std::mutex mutex_;
  List<Idler> idle_;
  bool has_spare_ = false;
  std::deque<std::shared_ptr<Share>> starved_;
  std::condition_variable starving_;
};

Helpers::Helpers(std::size_t most_threads) : share_(std::make_shared<Share>()) {
  share_->most_threads = most_threads;
}

void Helpers::submit(Job& job) {
  const std::shared_ptr<Share> share = share_;  // Once the job has run, this object may be gone.
  std::unique_lock lock(share->mutex);
  Threads::Wakeup wakeup;
  const bool needs_thread =
      share->threads <= share->open_jobs && share->threads < share->most_threads;
  try {
    if (needs_thread) {
      wakeup = Threads::all().lend(share);
      ++share->threads;
    }
  } catch (const Error& error) {
    if (share->threads == 0) {
      if (!Threads::all().lend_spare(share)) throw;
      ++share->threads;
    }
    log::warning("{}", error.what());
  }
  ++share->open_jobs;
  share->queue.push_back(job);
  lock.unlock();  // First, or the thread would wake only to wait for the lock.
  if (wakeup) wakeup->notify_one();
}

void Helpers::submit(std::function<void()> work) {
  auto job = std::make_unique<OwnedJob>(std::move(work));
  submit(*job);
  static_cast<void>(job.release());  // NOLINT(bugprone-unused-return-value): it deletes itself.
}

void Helpers::keep_spare_thread() { Threads::all().keep_spare(); }

}  // namespace farblk
