#include "daemon/metrics.h"

#include <future>

#include "daemon/daemon.h"
#include "metrics/sheet.h"

namespace farblk {
namespace {

constexpr const char* kBytesHelp = "Bytes of successful requests.";

// What the control loop copies for a scrape. The far larger work of making metrics of it is left
// to the scrape's own thread.
struct ExportFigures {
  std::string name;
  std::uint64_t size = 0, claims = 0;
  bool has_sync_error = false, has_problem = false, is_frozen = false;
  std::shared_ptr<const DiskMeter> meter;  // Null if it is unavailable.
  std::shared_ptr<const Throttle> throttle;
  Vitals vitals;
  bool is_idle_snapshot = false;
  std::optional<MoveReport> move;
};

struct DaemonFigures {
  std::vector<ExportFigures> exports;
  std::vector<std::function<void(MetricSheet&)>> of_targets;
};

DaemonFigures take_figures(Daemon& daemon) {
  DaemonFigures figures;
  const auto loops = loop_devices();
  for (const auto& entry : daemon.exports().table().entries()) {
    if (!entry.exported) {
      figures.exports.push_back({.name = entry.spec.name});
      continue;
    }
    Volume& volume = *entry.exported->volume;
    figures.exports.push_back(
        {.name = entry.exported->name,
         .size = volume.geometry().size,
         .claims = volume.claims().holders().size(),
         .has_sync_error = !volume.sync_error().empty(),
         .has_problem = !volume.problem(loops).empty(),
         .is_frozen = daemon.exports().freezes().is_frozen(volume),
         .meter = entry.exported->meter,
         .throttle = entry.exported->throttle,
         .vitals = volume.vitals,
         .is_idle_snapshot = entry.snapshot && entry.exported->meter->view_count() == 0,
         .move = daemon.exports().moves().report_on(entry.spec.name)});
  }
  for (const auto& target : daemon.targets()) figures.of_targets.push_back(target->measure());
  return figures;
}

void describe_export(MetricSheet& sheet, const ExportFigures& figures) {
  const MetricLabels labels{{"export", figures.name}};
  sheet.gauge("export_available", "0 while the disk cannot be opened.", labels,
              figures.meter != nullptr);
  if (!figures.meter) return;
  const DiskStats stats = figures.meter->since_start();
  sheet.gauge("export_size_bytes", "Size of the disk.", labels, figures.size);
  const auto& space = figures.vitals.space;
  if (space) {
    sheet.gauge("export_allocated_bytes", "What it takes of its pool, shared blocks included.",
                labels, space->allocated);
  }
  sheet.gauge(
      "export_problem",
      "1 while the disk is deleted, moved, cut down, used by another, full or out of reach.",
      labels, figures.has_problem ? 1 : 0);
  // Most exports of a server are these. Their one counter shows a backup between two scrapes.
  if (figures.is_idle_snapshot) {
    return sheet.counter("request_bytes_total", kBytesHelp, {labels[0], {"op", "read"}},
                         stats.of(IoKind::read).bytes);
  }
  if (space) {
    sheet.gauge("export_pool_free_bytes", "What its pool has left.", labels, space->pool_free);
    sheet.gauge("export_pool_nearly_full",
                "1 while its pool is nearly full, and its disks are thin.", labels,
                figures.vitals.is_pool_nearly_full);
  }
  sheet.gauge("export_sync_error", "1 while a sync error waits for an operator.", labels,
              figures.has_sync_error ? 1 : 0);
  sheet.gauge("export_claims", "Writers that hold the disk.", labels, figures.claims);
  sheet.gauge("export_frozen", "1 while a freeze holds its writes.", labels, figures.is_frozen);
  if (const auto& move = figures.move) {
    sheet.gauge("export_move_left_bytes", "What its move has yet to copy or look at.", labels,
                move->has_ended() ? 0 : move->left_bytes);
    sheet.gauge("export_move_failed", "1 if its last move has failed.", labels,
                move->state == MoveReport::State::failed);
  }
  sheet.gauge("export_throttled", "1 while requests wait for the export's limits.", labels,
              figures.throttle->is_biting(std::chrono::steady_clock::now()));
  sheet.counter("limit_delayed_requests_total",
                "Requests that have waited for the export's limits.", labels,
                figures.throttle->delayed_requests());
  sheet.counter("limit_wait_seconds_total", "The sum of their waiting times.", labels,
                std::chrono::duration<double>(figures.throttle->total_delay()).count());
  sheet.gauge("requests_in_flight", "Requests in storage.", labels, stats.in_flight);
  for (std::size_t kind = 0; kind < kIoKindNames.size(); ++kind) {
    const MetricLabels of_kind{labels[0], {"op", std::string(kIoKindNames[kind])}};
    const auto& counters = stats.kinds[kind];
    sheet.counter("requests_total", "Requests that have ended.", of_kind, request_count(counters));
    sheet.counter("request_errors_total", "Requests that failed.", of_kind, counters.errors);
    sheet.counter("request_bytes_total", kBytesHelp, of_kind, counters.bytes);
    if (!has_latency_metric(static_cast<IoKind>(kind))) continue;
    sheet.latency("request_duration_seconds", "Time that requests spent in storage.", of_kind,
                  counters);
  }
}

void describe_daemon(MetricSheet& sheet, const DaemonFigures& figures) {
  sheet.gauge("build_info", "The version.", {{"version", std::string(version())}}, 1);
  sheet.gauge("exports", "Exports and snapshots on offer.", {}, figures.exports.size());
  for (const ExportFigures& one : figures.exports) describe_export(sheet, one);
  for (const auto& describe_target : figures.of_targets) describe_target(sheet);
}

}  // namespace

DaemonMetrics::DaemonMetrics(EventLoop& control, Daemon& daemon, const Uri& address)
    : control_(control),
      daemon_(daemon),
      server_(address, [this](MetricSheet& sheet) { describe(sheet); }) {}

void DaemonMetrics::describe(MetricSheet& sheet) const {
  const auto task = std::make_shared<std::packaged_task<DaemonFigures()>>(
      [&daemon = daemon_] { return take_figures(daemon); });
  auto result = task->get_future();
  control_.post([task] { (*task)(); });
  while (result.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    if (loop_has_stopped_) throw Error(ESHUTDOWN, "the daemon is stopping");
  }
  describe_daemon(sheet, result.get());
}

}  // namespace farblk
