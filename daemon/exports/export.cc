#include "daemon/exports/export.h"

#include "block/filters/trim_guard.h"
#include "block/filters/write_through.h"

namespace farblk {

std::unique_ptr<GatedDisk> Export::open(EventLoop& loop, bool user_waits_for_room) const {
  auto disk =
      std::make_unique<WriteThrough>(volume->open(loop), sync, volume->claims().writes_through());
  auto guarded = std::make_unique<TrimGuard>(loop, std::move(disk), no_trim);
  auto metered = std::make_unique<MeteredDisk>(loop, std::move(guarded), meter);
  auto view = std::make_unique<GatedDisk>(
      loop, std::make_shared<ThrottledDisk>(loop, std::move(metered), throttle), volume->gate());
  view->report_slow_requests(slow_request, "export " + name);
  const auto patience = [waits = waits_for_room, limit = outage_limit, user_waits_for_room] {
    if (!*waits) return std::optional(Duration());
    return user_waits_for_room ? std::nullopt : std::optional(limit);
  };
  view->set_room_policy({patience, std::bind_front(&DiskMeter::count_failure, meter)});
  return view;
}

}  // namespace farblk
