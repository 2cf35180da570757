// How a mapping is doing, as status and the metrics tell it.
#pragma once

#include <string>

#include "core/loop/event_loop.h"

namespace farblk {

enum class MappingStatus : std::uint8_t {
  starting,
  open,
  stalled,  // Open, but a request is slow.
  failing,  // Open, but the disk answers with errors.
  waiting,
  failed,  // Past the outage limit.
  blocked,
  stopping,
};

constexpr std::string_view name_of(MappingStatus status) {
  constexpr std::array kNames{"starting", "open",   "stalled", "failing",
                              "waiting",  "failed", "blocked", "stopping"};
  return kNames.at(static_cast<std::size_t>(status));
}

struct MappingHealth {
  MappingStatus status{};
  TimePoint since;
  std::string problem;
  Duration oldest_request{};  // Zero if there is none.
  Duration outage{}, all_outages{};
};

// Times a mapping's statuses. An outage is all the time in which it is "waiting" or "failed".
class StatusClock {
 public:
  explicit StatusClock(TimePoint now) : since_(now) {}

  void observe(MappingStatus status, TimePoint now) {
    if (status == status_) return;
    if (is_outage(status_) && !is_outage(status)) past_outages_ += now - outage_since_;
    if (!is_outage(status_) && is_outage(status)) outage_since_ = now;
    status_ = status;
    since_ = now;
  }

  MappingHealth read(TimePoint now) const {
    const Duration outage = is_outage(status_) ? now - outage_since_ : Duration();
    return {.status = status_,
            .since = since_,
            .outage = outage,
            .all_outages = past_outages_ + outage};
  }

 private:
  static bool is_outage(MappingStatus status) {
    return status == MappingStatus::waiting || status == MappingStatus::failed;
  }

  MappingStatus status_ = MappingStatus::starting;
  TimePoint since_, outage_since_;
  Duration past_outages_{};
};

}  // namespace farblk
