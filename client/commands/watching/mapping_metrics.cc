#include "client/commands/watching/mapping_metrics.h"

#include <algorithm>

#include "client/commands/program_state.h"
#include "client/commands/watching/units.h"
#include "metrics/sheet.h"

namespace farblk::cli {
namespace {

constexpr std::array kMappingStatuses{"starting", "open",   "stalled", "failing",
                                      "waiting",  "failed", "blocked", "stopping"};

MetricLabels with(MetricLabels labels, const char* name, std::string value) {
  labels.push_back({name, std::move(value)});
  return labels;
}

double seconds_in(const Folder& folder, std::string_view milliseconds) {
  return static_cast<double>(folder.number(milliseconds)) / 1e3;
}

void describe_requests(MetricSheet& sheet, const MetricLabels& labels, const Folder& stats) {
  sheet.gauge("mapping_requests_in_flight", "Unfinished requests.", labels,
              stats.number("in_flight"));
  sheet.counter("mapping_request_errors_total", "Requests that failed.", labels,
                stats.number("errors"));
  for (std::size_t kind = 0; kind < kIoKindNames.size(); ++kind) {
    const std::string name(kIoKindNames[kind]);
    const MetricLabels of_kind = with(labels, "op", name);
    sheet.counter("mapping_requests_total", "Requests that have ended.", of_kind,
                  stats.number(name + "_requests"));
    sheet.counter("mapping_request_bytes_total", "Bytes of successful requests.", of_kind,
                  stats.number(name + "_bytes"));
    if (!has_latency_metric(static_cast<IoKind>(kind))) continue;
    KindCounters<std::uint64_t> counters{.nanoseconds = stats.number(name + "_time_ns")};
    std::vector<std::uint64_t> buckets = stats.numbers(name + "_latency");
    buckets.resize(kLatencyBuckets);
    std::ranges::copy(buckets, counters.latencies.begin());
    sheet.latency("mapping_request_duration_seconds", "Time from a request to its answer.", of_kind,
                  counters);
  }
}

void describe_paths(MetricSheet& sheet, const MetricLabels& labels, const Folder& session) {
  std::map<std::string, int> uses;  // One address may be given twice.
  for (const Folder& path : session.at("paths").children()) {
    std::string uri = path.text("uri");
    if (const int use = ++uses[uri]; use > 1) uri += "#" + std::to_string(use);
    const MetricLabels of_path = with(labels, "path", uri);
    sheet.gauge("mapping_path_up", "1 while the path is connected, or reaches a spare server.",
                of_path, path.text("state") == "connected" || path.number("spare") != 0);
    sheet.counter("mapping_path_reconnects_total", "Times that the path has come back.", of_path,
                  path.number("stats/reconnects"));
  }
}

void describe_mapping(MetricSheet& sheet, const ProgramState& program, const Folder& one) {
  const MetricLabels labels{{"mapping", one.text("name")},
                            {"export", one.text("mapping_path")},
                            {"session", one.text("session")}};
  for (const char* status : kMappingStatuses) {
    sheet.gauge("mapping_status", "1 for the status that the mapping has.",
                with(labels, "status", status), one.text("status") == status);
  }
  sheet.gauge("mapping_status_seconds", "How long it has had that status.", labels,
              seconds_in(one, "status_age_ms"));
  sheet.gauge("mapping_outage_seconds", "How long the present outage has lasted, or 0.", labels,
              seconds_in(one, "outage_ms"));
  sheet.counter("mapping_outage_seconds_total", "Time in all outages.", labels,
                seconds_in(one, "all_outages_ms"));
  sheet.gauge("mapping_oldest_request_seconds", "Age of the oldest unfinished request, or 0.",
              labels, seconds_in(one, "oldest_request_ms"));
  sheet.gauge("mapping_unflushed_bytes", "Bytes that were changed and answered but not flushed.",
              labels, one.number("unflushed_bytes"));
  const std::string& replay = one.text("replay");
  sheet.gauge("mapping_exposed", "1 while a power cut at the server would block it.", labels,
              one.number("unflushed_bytes") != 0 && replay != "ready" && replay != "needless");
  sheet.counter("mapping_replays_total", "Times that it has made up for a server's lost cache.",
                labels, one.number("replays"));
  sheet.gauge("mapping_throttled", "1 while requests wait for its export's limits on the server.",
              labels, one.number("throttled"));
  sheet.gauge("mapping_size_bytes", "Size of the disk.", labels, one.number("size_bytes"));
  describe_requests(sheet, labels, one.at("stats"));
  describe_paths(sheet, labels,
                 program.root.at("rtrs-client").at(tree::entry_name(one.text("session"))));
}

void describe_programs(MetricSheet& sheet, const std::vector<ProgramState>& programs) {
  std::size_t count = 0;
  for (const ProgramState& program : programs) {
    count += program.mappings().size();
    for (const Folder& one : program.mappings()) describe_mapping(sheet, program, one.at("rnbd"));
  }
  sheet.gauge("mappings", "Mappings whose process answers.", {}, count);
}

}  // namespace

void describe_mappings_at(const std::string& control_socket, MetricSheet& sheet) {
  describe_programs(sheet, {{control_socket, Folder(read_tree(control_socket, ""))}});
}

int run_metrics(Invocation& call) {
  Programs programs(call.options());
  call.parse(0, 0);
  const Programs::Census census = programs.take_census();
  // With --control, one program is all that was asked for, and its absence is an error.
  if (programs.is_chosen() && !census.silent.empty())
    std::rethrow_exception(census.silent.front().error);
  const std::vector<ProgramState> states = states_of(census.answers);
  if (programs.is_chosen() && states.front().is_daemon()) {
    throw Error(EINVAL, "cannot print the metrics of a daemon", "this command is for mappings",
                "start farblkd with --metrics HOST:PORT");
  }
  MetricSheet sheet;
  describe_programs(sheet, states);
  sheet.gauge("silent_programs", "Programs that were killed, keep restarting, or do not answer.",
              {}, census.silent.size() + (programs.is_chosen() ? 0 : troubled_units().size()));
  print(std::move(sheet).text());
  return 0;
}

}  // namespace farblk::cli
