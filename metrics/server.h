#pragma once

#include <functional>
#include <memory>

#include "core/net/uri.h"

namespace farblk {

class MetricSheet;

Uri to_metrics_address(const std::string& text);  // HOST:PORT. Throws.

// Serves /metrics to Prometheus from threads of its own. Its destructor waits for them.
class MetricsServer {
 public:
  // Fills the sheet, on any of those threads. If it throws, the scrape fails.
  using Describe = std::function<void(MetricSheet&)>;

  // Throws if it cannot listen on the host and port of `address`.
  MetricsServer(const Uri& address, Describe describe);
  ~MetricsServer();

  // The same check, without serving. Returns the addresses in the form that the web server wants.
  static std::string try_to_listen(const Uri& address);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace farblk
