#include "daemon/export.h"

#include "block/trim_guard.h"
#include "block/write_through.h"

namespace farblk {

std::unique_ptr<GatedDisk> Export::open(EventLoop& loop) const {
  std::unique_ptr<Disk> disk = volume->open(loop);
  if (sync) disk = std::make_unique<WriteThrough>(std::move(disk));
  auto guarded = std::make_unique<TrimGuard>(loop, std::move(disk), no_trim);
  auto metered = std::make_unique<MeteredDisk>(loop, std::move(guarded), meter);
  auto view = std::make_unique<GatedDisk>(
      loop, std::make_shared<ThrottledDisk>(loop, std::move(metered), throttle), volume->gate());
  view->report_slow_requests(slow_request, "export " + name);
  return view;
}

}  // namespace farblk
