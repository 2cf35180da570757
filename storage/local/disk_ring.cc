#include "storage/local/disk_ring.h"

#include <sys/eventfd.h>

#include <climits>

#include "core/log.h"

namespace farblk {
namespace {

void note_result(FileJob& job, int result) {
  if (result > 0) {
    job.progress += result;
    job.error = 0;
  } else if (result == -ECANCELED || result == -EINTR) {
    job.error = EAGAIN;  // ECANCELED: the ring could not start a kernel thread for it.
  } else {
    job.error = result == 0 ? EIO : -result;  // At 0, the file has shrunk.
  }
}

// A read through the page cache goes on in steps, each of which gets it at least a page further.
std::size_t most_steps_of(const FileJob& job) {
  const Io& io = *job.io;
  if (io.kind != IoKind::read || job.progress >= io.length) return 1;
  return 1 + (io.offset + io.length - 1) / kPageSize - (io.offset + job.progress) / kPageSize;
}

}  // namespace

DiskRing* DiskRing::of_this_thread() {
  thread_local std::unique_ptr<DiskRing> ring;
  try {
    if (!ring) ring = std::make_unique<DiskRing>();
  } catch (const Error& error) {
    log::warning("a disk is served more slowly: {}", error.what());
  }
  return ring.get();
}

// With the first setup, which needs Linux 6.1, a completion does not interrupt the thread.
DiskRing::DiskRing()
    : bell_(std::make_shared<Fd>(eventfd(0, EFD_CLOEXEC))),
      ring_({IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_TASKRUN_FLAG,
             0}) {
  const int result = io_uring_register_eventfd(ring_.get(), bell_->get());
  if (result < 0) throw Error(*bell_ ? -result : EMFILE, "cannot start io_uring");
}

void DiskRing::advance(int file, List<FileJob>& jobs, List<FileJob>& ended) {
  constexpr int kPerSubmission = 8;  // So that the device works while we prepare the rest.
  // One entry takes only so many steps, and the bell does not ring again for the others. Nor can we
  // go on for as long as the ring asks for it, since it may do so without a reason.
  constexpr std::size_t kStepsPerEntry = 16;
  std::size_t entries_left = most_steps_ / kStepsPerEntry + 1;
  do {
    if (!jobs.empty()) {
      start(file, jobs, kPerSubmission, 0);
      entries_left = most_steps_ / kStepsPerEntry + 1;
    }
    if (ring_.needs_entering()) ring_.enter();
    ring_.reap([&](void* data, int result) {
      auto& job = *static_cast<FileJob*>(data);
      most_steps_ -= most_steps_of(job);
      note_result(job, result);
      (job.is_unfinished() ? jobs : ended).push_back(job);
    });
  } while (!jobs.empty() || ring_.has_backlog() || (ring_.needs_entering() && entries_left-- > 0));
}

void DiskRing::read_cached(int file, List<FileJob>& jobs, List<FileJob>& ended) {
  while (!jobs.empty() || !is_idle()) {
    if (jobs.empty() && !ring_.has_backlog()) await_news();
    start(file, jobs, INT_MAX, RWF_NOWAIT);
    ring_.enter();
    ring_.reap([&](void* data, int result) {
      auto& job = *static_cast<FileJob*>(data);
      most_steps_ -= most_steps_of(job);
      job.error = std::cmp_equal(result, job.io->length - job.progress) ? 0 : EAGAIN;
      ended.push_back(job);
    });
  }
}

void DiskRing::await_news() const {
  eventfd_t count = 0;
  eventfd_read(bell_->get(), &count);
}

void DiskRing::start(int file, List<FileJob>& jobs, int most, int flags) {
  for (int count = 0; count < most && !jobs.empty(); ++count) {
    io_uring_sqe* request = io_uring_get_sqe(ring_.get());
    if (request == nullptr) return;
    FileJob& job = *jobs.pop_front();
    const Io& io = *job.io;
    const auto rest = static_cast<unsigned>(io.length - job.progress);
    if (io.kind == IoKind::read) {
      io_uring_prep_read(request, file, io.data + job.progress, rest, io.offset + job.progress);
    } else {
      io_uring_prep_write(request, file, io.data + job.progress, rest, io.offset + job.progress);
    }
    request->rw_flags = flags;
    io_uring_sqe_set_data(request, &job);
    most_steps_ += most_steps_of(job);
  }
}

}  // namespace farblk
