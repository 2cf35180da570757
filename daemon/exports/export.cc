#include "daemon/exports/export.h"

namespace farblk {

void Export::apply_live_options(const ExportSpec& spec) const {
  throttle->set(spec.limits);
  *no_trim = spec.no_trim;
  *waits_for_room = spec.waits_for_room;
}

std::unique_ptr<GatedDisk> Export::open(EventLoop& loop, bool user_waits_for_room,
                                        std::vector<Comparison> comparisons) const {
  const auto patience = [waits = waits_for_room, limit = outage_limit, user_waits_for_room] {
    if (!*waits) return std::optional(Duration());
    return user_waits_for_room ? std::nullopt : std::optional(limit);
  };
  return volume->stack().open(
      loop, {.label = "export " + name,
             .slow_request = slow_request,
             .room_policy = {patience, std::bind_front(&DiskMeter::count_failure, meter)},
             .throttle = throttle,
             .meter = meter,
             .no_trim = no_trim,
             .syncs_each_write = sync,
             .comparisons = std::move(comparisons)});
}

}  // namespace farblk
