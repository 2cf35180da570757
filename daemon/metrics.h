#pragma once

#include <atomic>

#include "core/loop/event_loop.h"
#include "metrics/server.h"

namespace farblk {

class Daemon;

// Each scrape asks `control` for the figures. Destroy it when that loop no longer runs.
class DaemonMetrics {
 public:
  DaemonMetrics(EventLoop& control, Daemon& daemon, const Uri& address);  // Throws.
  ~DaemonMetrics() { loop_has_stopped_ = true; }

 private:
  void describe(MetricSheet& sheet) const;

  EventLoop& control_;
  Daemon& daemon_;
  std::atomic<bool> loop_has_stopped_ = false;
  MetricsServer server_;
};

}  // namespace farblk
