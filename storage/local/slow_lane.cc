#include "storage/local/slow_lane.h"

namespace farblk {

void SlowLane::submit(FileJob& job) {
  ++open_jobs_;
  helpers_.submit(job);
}

void SlowLane::serve(FileJob& job) {
  job.error = file_.advance(*job.io, job.progress);
  // A huge request goes piece by piece, each behind the other jobs, so that it starves none.
  if (job.is_unfinished()) return helpers_.submit(job);
  if (job.io->kind == IoKind::trim || job.io->kind == IoKind::zero) ++erasures_;
  --open_jobs_;
  job.loop->post([&job] { job.finish(); });
}

}  // namespace farblk
