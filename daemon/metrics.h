#pragma once

#include <memory>

#include "core/loop/event_loop.h"
#include "core/net/uri.h"

namespace farblk {

class Daemon;

// Serves /metrics to Prometheus from threads of its own, which ask `control` at each scrape.
// Destroy it when that loop no longer runs.
class MetricsServer {
 public:
  // Throws if it cannot listen on the host and port of `address`.
  MetricsServer(EventLoop& control, const Daemon& daemon, const Uri& address);
  ~MetricsServer();

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace farblk
