#include "client/remote/replay_disk.h"

namespace farblk {

void ReplayDisk::submit(Io& io) {
  if (log_.capacity() == 0 || !modifies(io.kind)) return disk_->submit(io);
  Watched& request = requests_.take();
  request.stand_in_for<Watched>(io, *this);
  if (!request.admitted) request.admitted = loop_.now();
  send_write(request);
}

// Writes that overlap go one at a time. Together they could land in one order and be answered in
// the other, and a replay would then change contents that a read has seen.
void ReplayDisk::send_write(Watched& write) {
  write.era = log_.era();
  if (!write.holds_range && log_.mode() == ReplayLog::Mode::keeping) {
    write.holds_range = true;
    write.range.write = &write;
    write.range.loop = &loop_;
    write.range.is_exclusive = true;
    write.range.begin = write.offset;
    write.range.end = write.offset + write.length;
    if (!log_.ranges().acquire(write.range)) return;
  }
  disk_->submit(write);
}

void ReplayDisk::on_done(Watched& request) {
  if (request.error == 0 && !log_.keep(request, request.era)) return send_write(request);
  if (std::exchange(request.holds_range, false)) log_.ranges().release(request.range);
  requests_.give_back(request);
  request.original->finish(request.error);
}

}  // namespace farblk
