#include "core/process/systemd.h"

#include <fmt/format.h>
#include <systemd/sd-daemon.h>

#include "core/text.h"

namespace farblk::systemd {

void notify_ready() { sd_notify(0, "READY=1"); }

void notify_reloading() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  const auto microseconds = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
  sd_notify(0, fmt::format("RELOADING=1\nMONOTONIC_USEC={}", microseconds).c_str());
}

void notify_stopping() { sd_notify(0, "STOPPING=1"); }

void notify_status(std::string_view line) { sd_notify(0, ("STATUS=" + printable(line)).c_str()); }

Watchdog::Watchdog(EventLoop& loop, std::function<bool()> is_healthy)
    : is_healthy_(std::move(is_healthy)), timer_(loop, [this] { feed(); }) {
  std::uint64_t microseconds = 0;
  if (sd_watchdog_enabled(0, &microseconds) <= 0) return;
  interval_ = std::chrono::microseconds(microseconds / 4);
  timer_.start(interval_);
}

void Watchdog::feed() {
  if (!is_healthy_ || is_healthy_()) sd_notify(0, "WATCHDOG=1");
  timer_.start(interval_);
}

}  // namespace farblk::systemd
