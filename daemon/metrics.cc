#include "daemon/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <cmath>
#include <future>
#include <limits>

#include "core/log.h"
#include "core/net/socket.h"
#include "core/text.h"
#include "daemon/daemon.h"

namespace farblk {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;
using Labels = std::vector<ClientMetric::Label>;

class MetricSheet {
 public:
  void gauge(const char* name, const char* help, const Labels& labels, std::uint64_t value) {
    add(name, help, MetricType::Gauge, labels).gauge.value = static_cast<double>(value);
  }
  void counter(const char* name, const char* help, const Labels& labels, std::uint64_t value) {
    add(name, help, MetricType::Counter, labels).counter.value = static_cast<double>(value);
  }
  void latency(const Labels& labels, const KindCounters<std::uint64_t>& counters) {
    auto& histogram = add("request_duration_seconds", "Time that requests spent in storage.",
                          MetricType::Histogram, labels)
                          .histogram;
    histogram.sample_sum = static_cast<double>(counters.nanoseconds) * 1e-9;
    for (int exponent = 0; const std::uint64_t count : counters.latencies) {
      histogram.sample_count += count;
      histogram.bucket.push_back({histogram.sample_count, std::ldexp(1e-6, exponent++)});
    }
    histogram.bucket.back().upper_bound = std::numeric_limits<double>::infinity();
  }

  std::vector<MetricFamily> families() && {
    std::vector<MetricFamily> all;
    all.reserve(families_.size());
    for (auto& [name, family] : families_) all.push_back(std::move(family));
    return all;
  }

 private:
  ClientMetric& add(const std::string& name, const char* help, MetricType type,
                    const Labels& labels) {
    MetricFamily& family =
        families_.try_emplace(name, MetricFamily{"farblk_" + name, help, type}).first->second;
    return family.metric.emplace_back(ClientMetric{.label = labels});
  }

  std::map<std::string, MetricFamily> families_;
};

// What the control loop copies for a scrape. The far larger work of making metrics of it is left
// to the scrape's own thread.
struct ExportFigures {
  std::string name;
  std::uint64_t size = 0, claims = 0;
  bool has_sync_error = false, has_problem = false;
  std::shared_ptr<const DiskMeter> meter;
};

struct SessionFigures {
  std::string name;
  Peer peer;
  std::vector<PathInfo> paths;
};

struct DaemonFigures {
  std::vector<ExportFigures> exports;
  std::vector<SessionFigures> sessions;
  std::size_t nbd_clients = 0;
};

DaemonFigures take_figures(const Daemon& daemon) {
  DaemonFigures figures{.nbd_clients = daemon.nbd_clients().size()};
  const auto loops = loop_devices();
  for (const auto& entry : daemon.exports()) {
    Volume& volume = *entry.offer->volume;
    const ManagedStorage& storage = VolumeSet::storage_of(volume);
    figures.exports.push_back(
        {.name = entry.offer->name,
         .size = volume.geometry().size,
         .claims = volume.claims().holders().size(),
         .has_sync_error = volume.syncs().error() != 0 || !storage.fault().empty(),
         .has_problem = !storage.problem(loops).empty(),
         .meter = entry.offer->meter});
  }
  for (SessionReport& report : daemon.sessions()) {
    figures.sessions.push_back(
        {std::move(report.name), std::move(report.peer), std::move(report.paths)});
  }
  return figures;
}

void describe_export(MetricSheet& sheet, const ExportFigures& figures) {
  const Labels labels{{"export", printable(figures.name)}};
  const DiskStats stats = figures.meter->since_start();
  sheet.gauge("export_size_bytes", "Size of the disk.", labels, figures.size);
  sheet.gauge("export_sync_error", "1 while a sync error waits for an operator.", labels,
              figures.has_sync_error ? 1 : 0);
  sheet.gauge("export_problem", "1 while the disk is deleted, moved, cut down or used by another.",
              labels, figures.has_problem ? 1 : 0);
  sheet.gauge("export_claims", "Writers that hold the disk.", labels, figures.claims);
  sheet.gauge("requests_in_flight", "Requests in storage.", labels, stats.in_flight);
  for (std::size_t kind = 0; kind < kIoKindNames.size(); ++kind) {
    const Labels of_kind{labels[0], {"op", std::string(kIoKindNames[kind])}};
    const auto& counters = stats.kinds[kind];
    sheet.counter("requests_total", "Requests that have ended.", of_kind, request_count(counters));
    sheet.counter("request_errors_total", "Requests that failed.", of_kind, counters.errors);
    sheet.counter("request_bytes_total", "Bytes of successful requests.", of_kind, counters.bytes);
    if (kind <= static_cast<std::size_t>(IoKind::flush)) sheet.latency(of_kind, counters);
  }
}

void describe_session(MetricSheet& sheet, const SessionFigures& report) {
  const Labels labels{{"session", printable(report.name)},
                      {"hostname", printable(report.peer.hostname)},
                      {"address", printable(report.peer.address)}};
  std::uint64_t connected = 0;
  std::uint64_t checksum_errors = 0;
  for (const PathInfo& path : report.paths) {
    connected += path.connected ? 1 : 0;
    checksum_errors += path.stats.checksum_errors;
  }
  sheet.gauge("session_paths", "Connected paths.", labels, connected);
  sheet.gauge("session_checksum_errors", "Damaged messages on the session's current paths.", labels,
              checksum_errors);
}

std::vector<MetricFamily> describe_daemon(const DaemonFigures& figures) {
  MetricSheet sheet;
  const auto& [exports, sessions, nbd_clients] = figures;
  sheet.gauge("build_info", "The version.", {{"version", std::string(version())}}, 1);
  sheet.gauge("exports", "Exports on offer.", {}, exports.size());
  sheet.gauge("sessions", "Open sessions.", {}, sessions.size());
  sheet.gauge("nbd_clients", "Connections on the NBD listeners.", {}, nbd_clients);
  for (const ExportFigures& one : exports) describe_export(sheet, one);
  for (const SessionFigures& one : sessions) describe_session(sheet, one);
  return std::move(sheet).families();
}

class DaemonCollectable final : public prometheus::Collectable {
 public:
  DaemonCollectable(EventLoop& control, const Daemon& daemon)
      : control_(control), daemon_(daemon) {}

  std::vector<MetricFamily> Collect() const override {
    const auto task = std::make_shared<std::packaged_task<DaemonFigures()>>(
        [&daemon = daemon_] { return take_figures(daemon); });
    auto result = task->get_future();
    control_.post([task] { (*task)(); });
    while (result.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
      if (loop_has_stopped) return {};
    }
    return describe_daemon(result.get());
  }

  std::atomic<bool> loop_has_stopped = false;

 private:
  EventLoop& control_;
  const Daemon& daemon_;
};

// In the form that the web server wants. Its own errors give no reason, so we bind once first.
std::string checked_endpoints(const Uri& address) {
  std::string endpoints;
  listen_on_each_address(address, [&](const Uri& one) {
    const Uri bound = bound_uri(one, listen_on(one, 1).get());
    const std::string uri = bound.to_string();
    endpoints += (endpoints.empty() ? "" : ",") + uri.substr(uri.find("//") + 2);
    return bound.port;
  });
  return endpoints;
}

}  // namespace

struct MetricsServer::Parts {
  Parts(EventLoop& control, const Daemon& daemon, const std::string& endpoint)
      : collectable(std::make_shared<DaemonCollectable>(control, daemon)),
        exposer(std::vector<std::string>{"listening_ports", endpoint, "num_threads", "4",
                                         "request_timeout_ms", "2000"}) {
    exposer.RegisterCollectable(collectable);
  }

  std::shared_ptr<DaemonCollectable> collectable;
  prometheus::Exposer exposer;
};

MetricsServer::MetricsServer(EventLoop& control, const Daemon& daemon, const Uri& address) {
  try {
    const std::string endpoints = checked_endpoints(address);
    parts_ = std::make_unique<Parts>(control, daemon, endpoints);
    for (const auto endpoint : split(endpoints, ',')) {
      log::info("metrics are at http://{}/metrics", endpoint);
    }
  } catch (const std::exception& error) {
    throw Error(EADDRNOTAVAIL, "cannot serve metrics", error.what());
  }
}

MetricsServer::~MetricsServer() { parts_->collectable->loop_has_stopped = true; }

}  // namespace farblk
