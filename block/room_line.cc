#include "block/room_line.h"

namespace farblk {

std::optional<Duration> RoomLine::patience() const {
  return policy_.patience ? policy_.patience() : Duration();
}

int RoomLine::offer(Io& write) {
  const auto limit = patience();
  if (!limit) return kNoRoom;
  if (loop_.now() - write.admitted.value_or(TimePoint()) >= *limit) {
    if (policy_.gave_up) policy_.gave_up(write.kind);
    return ENOSPC;
  }
  line_.push_back(write);
  if (!next_try_.is_running()) next_try_.start(kRoomRecheck);
  return 0;
}

void RoomLine::on_ended(const Io& write) {
  if (write.error == 0) remove([](const Io&) { return true; }, retry_);
}

void RoomLine::remove(const IoTest& is_meant, const std::function<void(Io&)>& take) {
  line_.for_each([&](Io& write) {
    if (!is_meant(write)) return;
    write.unlink();
    take(write);
  });
}

// Each is first in turn, since a small write may fit where a large one does not. Those whose time
// is up get a last try.
void RoomLine::try_again() {
  if (line_.empty()) return;
  next_try_.start(kRoomRecheck);
  const Io* first = &line_.front();
  const Duration limit = patience().value_or(Duration());
  remove(
      [&](const Io& write) {
        return &write == first || loop_.now() - write.admitted.value_or(TimePoint()) >= limit;
      },
      retry_);
}

}  // namespace farblk
