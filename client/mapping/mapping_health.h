// How a mapping is doing, as status and the metrics tell it.
#pragma once

#include <string>

#include "core/loop/event_loop.h"

namespace farblk {

struct MappingHealth {
  // Mapping::status(), but an open one is "stalled" while a request is slow, and "failing" while
  // the disk answers with errors.
  std::string_view status;
  TimePoint since;
  std::string problem;
  Duration oldest_request{};  // Zero if there is none.
  Duration outage{}, all_outages{};
};

// Times a mapping's statuses. An outage is all the time in which it is "waiting" or "failed".
class StatusClock {
 public:
  void observe(std::string_view status, TimePoint now) {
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
  static bool is_outage(std::string_view status) {
    return status == "waiting" || status == "failed";
  }

  std::string_view status_;
  TimePoint since_, outage_since_;
  Duration past_outages_{};
};

}  // namespace farblk
