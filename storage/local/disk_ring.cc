#include "storage/local/disk_ring.h"

#include <sys/eventfd.h>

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
    : bell_(eventfd(0, EFD_CLOEXEC)),
      ring_({IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_TASKRUN_FLAG,
             0}) {
  const int result = io_uring_register_eventfd(ring_.get(), bell_.get());
  if (result < 0) throw Error(bell_ ? -result : EMFILE, "cannot start io_uring");
}

void DiskRing::advance(int file, List<FileJob>& jobs, List<FileJob>& ended) {
  do {
    start_some(file, jobs);
    if (ring_.needs_entering()) ring_.enter();
    ring_.reap([&](void* data, int result) {
      auto& job = *static_cast<FileJob*>(data);
      --in_flight_;
      note_result(job, result);
      (job.is_unfinished() ? jobs : ended).push_back(job);
    });
  } while (!jobs.empty() || ring_.needs_entering());
}

void DiskRing::start_some(int file, List<FileJob>& jobs) {
  constexpr int kPerSubmission = 16;  // So that the device works while we prepare the rest.
  for (int count = 0; count < kPerSubmission && !jobs.empty(); ++count) {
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
    io_uring_sqe_set_data(request, &job);
    ++in_flight_;
  }
}

}  // namespace farblk
