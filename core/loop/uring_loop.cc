#include "core/loop/uring_loop.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "core/log.h"
#include "core/log_audience.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk {
namespace {

// Small, because kernels before 5.12 and some later ones count rings as locked memory. A full
// submission queue is submitted early, and the kernel keeps completions that overflow.
constexpr unsigned kSubmissionEntries = 256;
constexpr unsigned kCompletionEntries = 2048;

Error ring_error(int code) {
  constexpr std::string_view kAction = "cannot start io_uring";
  const auto setting = read_file("/proc/sys/kernel/io_uring_disabled");
  if (code == EPERM && setting && trim(*setting) != "0") {
    return {code, kAction, "the kernel.io_uring_disabled setting forbids it",
            "run 'sysctl kernel.io_uring_disabled=0'"};
  }
  if (code == EPERM || code == EACCES || code == ENOSYS) {
    return {code, kAction,
            errno_text(code) +
                " (a seccomp filter or security module blocks it, or the kernel "
                "was built without it)",
            "allow the io_uring_setup, io_uring_enter and io_uring_register system calls in the "
            "container or unit, on Linux 5.15 or later"};
  }
  return {code, kAction, {}, code == ENOMEM ? "raise the locked-memory limit (ulimit -l)" : ""};
}

// Each of these means "reap, then come back".
bool is_transient(int result) {
  return result >= 0 || result == -EINTR || result == -ETIME || result == -EBUSY ||
         result == -EAGAIN;
}

}  // namespace

std::unique_ptr<Loop> Loop::create() { return std::make_unique<UringLoop>(); }

std::optional<int> Operation::cancel() {
  if (!is_active()) return std::nullopt;
  if (in_kernel_) loop_.wait_for_cancellation(*this);
  unlink();
  return result_;
}

FdWatcher::FdWatcher(UringLoop& loop, std::function<void(int)> ready)
    : ready_(std::move(ready)), poll_(loop, [this](int result) {
        if (result == -ECANCELED) {  // The thread that ran the loop before has exited.
          start();
        } else {
          ready_(result < 0 ? POLLERR : result);
        }
      }) {}

void FdWatcher::watch(int fd, unsigned events) {
  if (is_watching() && fd == fd_ && events == events_) return;
  poll_.cancel();
  fd_ = fd;
  events_ = events;
  start();
}

void FdWatcher::start() {
  poll_.start([&](io_uring_sqe* entry) { io_uring_prep_poll_add(entry, fd_, events_); });
}

UringLoop::Ring::Ring() {
  int result = 0;
  // The first set spares an interrupt per completion, and needs Linux 5.19.
  for (const unsigned flags : {IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG, 0U}) {
    io_uring_params parameters{};
    parameters.flags = flags | IORING_SETUP_CQSIZE;
    parameters.cq_entries = kCompletionEntries;
    result = io_uring_queue_init_params(kSubmissionEntries, &ring_, &parameters);
    if (result != -EINVAL) break;
  }
  if (result < 0) throw ring_error(-result);
  if ((ring_.features & IORING_FEAT_NATIVE_WORKERS) == 0) {
    io_uring_queue_exit(&ring_);
    throw Error(ENOSYS, "cannot start io_uring", "this kernel's is too old",
                "use Linux 5.15 or later");
  }
}

UringLoop::UringLoop()
    : wakeup_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      wakeup_watcher_(*this, [this](int) { on_woken(); }) {
  if (!wakeup_) throw Error(errno, "cannot create an event loop");
  set_now(std::chrono::steady_clock::now());
  wakeup_watcher_.watch(wakeup_.get(), POLLIN);
}

UringLoop::~UringLoop() {
  do {
    std::exchange(posted_, {}).clear();
    drop_pending_work();
  } while (!posted_.empty());
  for (const auto& operation : abandoned_)
    operation->in_kernel_ = false;  // They end with the ring.
}

void UringLoop::submit_now() { FARBLK_CHECK(is_transient(io_uring_submit(ring_.get()))); }

void UringLoop::abandon(std::unique_ptr<Operation> operation) {
  std::erase_if(abandoned_, [](const auto& earlier) { return !earlier->in_kernel_; });
  operation->done_ = [](int) {};
  abandoned_.push_back(std::move(operation));
}

void UringLoop::run() {
  thread_ = std::this_thread::get_id();
  while (!stopping_.load(std::memory_order_relaxed)) turn(TimePoint::max());
  stopping_ = false;
}

bool UringLoop::run_until(const std::function<bool()>& condition, Duration limit) {
  thread_ = std::this_thread::get_id();
  const TimePoint end = std::chrono::steady_clock::now() + limit;
  // A condition may depend on another thread or process, which does not wake this loop.
  constexpr std::chrono::milliseconds kRecheck{10};
  while (!condition()) {
    if (now() >= end) return false;
    turn(std::min(end, now() + kRecheck));
  }
  return true;
}

void UringLoop::stop() {
  post([this] { stopping_ = true; });
}

void UringLoop::post(std::function<void()> work) {
  // Only then, since it allocates.
  if (log::Transcript::is_kept()) work = log::carry(std::move(work));
  // All under the lock, so that the loop cannot run the work and be destroyed before we are done.
  const std::lock_guard lock(posted_mutex_);
  posted_.push_back(std::move(work));
  if (!has_posts_.exchange(true) && is_asleep_) eventfd_write(wakeup_.get(), 1);
}

bool UringLoop::is_this_thread() const {
  return thread_.load(std::memory_order_relaxed) == std::this_thread::get_id();
}

Uuid UringLoop::random_uuid() { return farblk::random_uuid(); }

void UringLoop::on_woken() {
  eventfd_t count = 0;
  eventfd_read(wakeup_.get(), &count);
  wakeup_watcher_.watch(wakeup_.get(), POLLIN);
}

void UringLoop::run_posted() {
  running_.clear();  // Not empty if one of them threw.
  {
    const std::lock_guard lock(posted_mutex_);
    running_.swap(posted_);
    has_posts_ = false;
  }
  for (auto& work : running_) work();
  running_.clear();
}

io_uring_sqe* UringLoop::next_entry() {
  for (;;) {
    if (io_uring_sqe* entry = io_uring_get_sqe(ring_.get())) return entry;
    submit_now();
    reap();
  }
}

void UringLoop::turn(TimePoint latest) {
  if (has_tasks() || !completed_.empty()) {
    enter(now());
    set_now(std::chrono::steady_clock::now());
  } else {
    wait(std::min(latest, next_deadline()));
  }
  reap();
  // Only those reaped so far: a callback that fills the ring reaps more.
  List<Operation> due;
  due.splice(completed_);
  while (Operation* operation = due.pop_front()) operation->done_(operation->result_);
  if (has_posts_) run_posted();
  // After the I/O, so that a timeout never overtakes the answer that it waits for.
  run_due_timers();
  run_tasks();
  if (!may_block_ && log::is_enabled(LogLevel::debug)) report_slow_turn();
}

// A loop must never wait for anything but events. This shows an operator or a test where one does.
void UringLoop::report_slow_turn() {
  constexpr std::chrono::milliseconds kLongestTurn{100};
  // Submitting can block too, and would otherwise look like the wait for the next event.
  submit_now();
  const auto time =
      std::chrono::floor<std::chrono::milliseconds>(std::chrono::steady_clock::now() - now());
  if (time < kLongestTurn) return;
  log::debug("a turn of the loop on thread {} took {} ms", read_attribute("/proc/thread-self/comm"),
             time.count());
}

void UringLoop::wait(TimePoint deadline) {
  const TimePoint began = std::chrono::steady_clock::now();
  const TimePoint poll_until = std::min(deadline, polling_.poll_until(began));
  if (poll_until <= began || !poll(poll_until)) sleep(deadline);
  set_now(std::chrono::steady_clock::now());
  polling_.on_waited(now() - began);
}

void UringLoop::sleep(TimePoint deadline) {
  // In this order, and post() in the other: so at least one of the two sees the other's flag.
  is_asleep_ = true;
  enter(has_posts_ ? now() : deadline);
  is_asleep_ = false;
}

// Returns whether something has completed or was posted.
bool UringLoop::poll(TimePoint until) {
  io_uring* ring = ring_.get();
  if (io_uring_sq_ready(ring) > 0) enter(now());
  TimePoint time = std::chrono::steady_clock::now();
  TimePoint next_yield = time;
  while (io_uring_cq_ready(ring) == 0 && !has_posts_) {
    if (time >= until) return false;
    const TimePoint before = time;
    // The kernel has completions that it posts only when it is entered.
    if ((IO_URING_READ_ONCE(*ring->sq.kflags) & (IORING_SQ_TASKRUN | IORING_SQ_CQ_OVERFLOW)) != 0) {
      enter(now());
    } else if (time >= next_yield) {
      sched_yield();
      time = std::chrono::steady_clock::now();
      polling_.on_yielded(before, time);
      next_yield = time + PollingPolicy::kYieldInterval;
    }
    time = std::chrono::steady_clock::now();
  }
  return true;
}

void UringLoop::enter(TimePoint deadline) {
  int result = 0;
  if (deadline <= now()) {
    result = io_uring_submit_and_get_events(ring_.get());
  } else if (deadline == TimePoint::max()) {
    result = io_uring_submit_and_wait(ring_.get(), 1);
  } else {
    constexpr long long kSecond = 1'000'000'000;
    const long long wait = (deadline - now()).count();
    __kernel_timespec timeout{.tv_sec = wait / kSecond, .tv_nsec = wait % kSecond};
    io_uring_cqe* first = nullptr;
    result = io_uring_submit_and_wait_timeout(ring_.get(), &first, 1, &timeout, nullptr);
  }
  FARBLK_CHECK(is_transient(result));
}

void UringLoop::reap() {
  unsigned head = 0;
  unsigned count = 0;
  io_uring_cqe* completion = nullptr;
  io_uring_for_each_cqe(ring_.get(), head, completion) {
    ++count;
    auto* operation = static_cast<Operation*>(io_uring_cqe_get_data(completion));
    if (operation == nullptr) continue;  // A cancellation's own result.
    operation->in_kernel_ = false;
    operation->result_ = completion->res;
    completed_.push_back(*operation);
  }
  io_uring_cq_advance(ring_.get(), count);
}

void UringLoop::wait_for_cancellation(Operation& operation) {
  reap();
  // Again and again, because a request that is just being retried can miss a cancellation.
  while (operation.in_kernel_) {
    io_uring_sqe* entry = next_entry();
    io_uring_prep_cancel(entry, &operation, 0);
    io_uring_sqe_set_data(entry, nullptr);
    FARBLK_CHECK(is_transient(io_uring_submit_and_get_events(ring_.get())));
    reap();
    if (!operation.in_kernel_) return;
    enter(now() + std::chrono::milliseconds(10));
    reap();
  }
}

}  // namespace farblk
