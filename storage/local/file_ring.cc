#include "storage/local/file_ring.h"

namespace farblk {

FileRing::Entry::Entry(FileRing& ring)
    : operation(ring.loop_, [this, &ring](int result) { ring.on_result(*this, result); }) {}

void FileRing::submit(FileJob& job, Manner manner) {
  Entry& entry = entries_.take(*this);
  entry.job = &job;
  entry.manner = manner;
  entry.operation.start([&](io_uring_sqe* request) {
    const Io& io = *job.io;
    const auto rest = static_cast<unsigned>(io.length - job.progress);
    if (io.kind == IoKind::read) {
      io_uring_prep_read(request, file_, io.data + job.progress, rest, io.offset + job.progress);
    } else {
      io_uring_prep_write(request, file_, io.data + job.progress, rest, io.offset + job.progress);
    }
    if (manner == Manner::on_kernel_thread) io_uring_sqe_set_flags(request, IOSQE_ASYNC);
    if (manner == Manner::without_waiting) request->rw_flags = RWF_NOWAIT;
  });
}

void FileRing::on_result(Entry& entry, int result) {
  FileJob& job = *entry.job;
  entries_.give_back(entry);
  if (result > 0) {
    job.progress += result;
    const bool is_short = job.progress < job.io->length;
    if (is_short && entry.manner != Manner::without_waiting) return submit(job);
    job.error = is_short ? EAGAIN : 0;
  } else if (result == -ECANCELED || result == -EINTR) {
    job.error = EAGAIN;  // ECANCELED: the ring could not start a kernel thread for it.
  } else {
    job.error = result == 0 ? EIO : -result;  // At 0, the file has shrunk.
  }
  ended_(job);
}

}  // namespace farblk
