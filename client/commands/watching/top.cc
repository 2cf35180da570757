#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>
#include <tuple>

#include "block/filters/disk_meter.h"
#include "client/commands/program_state.h"
#include "client/commands/table.h"
#include "client/commands/watching/terminal.h"
#include "core/system.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

constexpr std::size_t kHistoryLength = 30;
constexpr std::size_t kNameColumns = 24;

// The counters of a disk or a session.
struct Activity {
  std::uint64_t requests = 0, read_bytes = 0, write_bytes = 0, nanoseconds = 0;
  std::array<std::uint64_t, kLatencyBuckets> latencies{};

  // Counters that went back were reset, or belong to a restarted program.
  Activity since(const Activity& earlier) const {
    const auto growth = [](std::uint64_t now, std::uint64_t before) {
      return now >= before ? now - before : now;
    };
    Activity change{growth(requests, earlier.requests), growth(read_bytes, earlier.read_bytes),
                    growth(write_bytes, earlier.write_bytes),
                    growth(nanoseconds, earlier.nanoseconds)};
    std::ranges::transform(latencies, earlier.latencies, change.latencies.begin(), growth);
    return change;
  }
};

Activity activity_of_disk(const Folder& stats) {
  Activity total{.read_bytes = stats.number("read_bytes"),
                 .write_bytes = stats.number("write_bytes")};
  for (const std::string_view kind : kIoKindNames) {
    total.requests += stats.number(fmt::format("{}_requests", kind));
    total.nanoseconds += stats.number(fmt::format("{}_time_ns", kind));
    auto counts = stats.numbers(fmt::format("{}_latency", kind));
    counts.resize(kLatencyBuckets);
    std::ranges::transform(total.latencies, counts, total.latencies.begin(), std::plus());
  }
  return total;
}

// The buckets are powers of two, so this is a bound.
std::string format_p99(const Activity& change) {
  const std::uint64_t count = std::reduce(change.latencies.begin(), change.latencies.end());
  std::uint64_t seen = 0;
  for (std::size_t bucket = 0; bucket < kLatencyBuckets && count != 0; ++bucket) {
    seen += change.latencies[bucket];
    if (seen * 100 < count * 99) continue;
    const bool is_last = bucket + 1 == kLatencyBuckets;
    return (is_last ? ">" : "<") +
           format_latency(std::ldexp(1000, static_cast<int>(bucket) - (is_last ? 1 : 0)));
  }
  return "";
}

// The newest value is on the left, so that a narrow terminal cuts off the oldest.
std::string sparkline(const std::deque<double>& history) {
  constexpr std::array<std::string_view, 8> kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const double highest = std::max(std::ranges::max(history), 1e-9);
  std::string line;
  for (const double value : history) {
    line += kBars[static_cast<std::size_t>(std::ceil(value / highest * (kBars.size() - 1)))];
  }
  return line;
}

class TopView {
 public:
  // Compares with the last call.
  void update(const std::vector<ProgramState>& programs) {
    const auto now = std::chrono::steady_clock::now();
    seconds_ = std::chrono::duration<double>(now - std::exchange(last_time_, now)).count();
    previous_ = std::exchange(series_, {});
    exports_ = mappings_ = sessions_ = {};
    for (const ProgramState& program : programs) {
      for (const Folder& one : program.exports()) {
        const Row row = disk_row(program, one);
        const bool is_idle_snapshot =
            is_snapshot(one) && one.number("connections") == 0 && row.change.requests == 0;
        if (!is_idle_snapshot) exports_.push_back(row);
      }
      for (const Folder& one : program.mappings())
        mappings_.push_back(disk_row(program, one.at("rnbd")));
      for (const Folder& one : program.sessions()) sessions_.push_back(session_row(program, one));
    }
  }

  // Only the rows with `filter` in their names.
  std::string frame(const std::string& filter) const {
    return draw("EXPORT", {">LATENCY", ">P99", ">BUSY"}, exports_, filter) +
           draw("MAPPING", {">LATENCY", ">P99", ">BUSY"}, mappings_, filter) +
           draw("SESSION", {"ROLE", ">QUEUE"}, sessions_, filter);
  }

 private:
  struct Series {
    Activity counters;
    std::deque<double> iops;
  };
  struct Row {
    std::string name;
    Activity change;
    std::string graph;
    std::vector<std::string> details;
  };

  double per_second(std::uint64_t amount) const { return static_cast<double>(amount) / seconds_; }

  Row follow(const std::string& key, const std::string& name, const Activity& counters) {
    const auto known = previous_.find(key + name);
    Series& series = series_[key + name] =
        known != previous_.end() ? known->second : Series{counters};
    const Activity change = counters.since(std::exchange(series.counters, counters));
    if (known != previous_.end()) series.iops.push_front(per_second(change.requests));
    if (series.iops.size() > kHistoryLength) series.iops.pop_back();
    return {name, change, series.iops.empty() ? "" : sparkline(series.iops)};
  }

  Row disk_row(const ProgramState& program, const Folder& disk) {
    Row row =
        follow(program.socket + "\ndisk ", disk.text("name"), activity_of_disk(disk.at("stats")));
    const Activity& change = row.change;
    row.details = {change.requests == 0 ? ""
                                        : format_latency(per_second(change.nanoseconds) /
                                                         per_second(change.requests)),
                   format_p99(change), disk.text("stats/in_flight")};
    const std::string& status = disk.text("status");
    if (!status.empty() && status != "open" && status != "available") row.graph = status;
    if (disk.number("throttled") != 0) {
      const double wait = 1e3 * static_cast<double>(disk.number("limit_wait_us"));
      // The latency of an export is that of its storage, and leaves this wait out.
      row.graph = wait == 0 ? "throttled" : "throttled " + format_latency(wait);
    }
    return row;
  }

  Row session_row(const ProgramState& program, const Folder& session) {
    const Traffic traffic = traffic_of_session(session);
    Row row = follow(program.socket + "\nsession ", session.name(),
                     {traffic.reads + traffic.writes, traffic.read_bytes, traffic.write_bytes});
    row.details = {program.is_daemon() ? "server" : "client",
                   fmt::format("{}/{}", traffic.in_flight, session.text("queue_depth"))};
    return row;
  }

  std::string draw(const std::string& kind, const std::vector<std::string>& details,
                   std::vector<Row> rows, const std::string& filter) const {
    std::erase_if(rows, [&](const Row& row) {
      return to_lower(row.name).find(to_lower(filter)) == std::string::npos;
    });
    if (rows.empty()) return "";
    // The padding keeps the columns still while the numbers change.
    std::vector<std::string> headings{kind, "> IOPS", ">       READ", ">      WRITE"};
    headings.insert(headings.end(), details.begin(), details.end());
    headings.emplace_back("IOPS, NEWEST FIRST");
    Table table(headings);
    // The busiest first, and equals by name, so that idle rows keep their places.
    std::ranges::sort(rows, [](const Row& one, const Row& other) {
      return std::tie(other.change.requests, one.name) < std::tie(one.change.requests, other.name);
    });
    for (const Row& row : rows) {
      std::vector<std::string> cells{std::string(clip(row.name, kNameColumns)),
                                     format_count(per_second(row.change.requests)),
                                     format_throughput(per_second(row.change.read_bytes)),
                                     format_throughput(per_second(row.change.write_bytes))};
      cells.insert(cells.end(), row.details.begin(), row.details.end());
      cells.push_back(row.graph);
      table.add(std::move(cells));
    }
    return "\n" + table.text();
  }

  std::vector<Row> exports_, mappings_, sessions_;
  std::map<std::string, Series> series_, previous_;
  std::chrono::steady_clock::time_point last_time_;
  double seconds_ = 1;
};

}  // namespace

int run_top(Invocation& call) {
  Programs programs(call.options());
  std::chrono::milliseconds interval{1000};
  std::uint64_t frames = UINT64_MAX;
  call.options()
      .value("interval", "SECONDS", "time between updates (default 1)",
             [&](const std::string& text) {
               interval = std::clamp<std::chrono::milliseconds>(
                   to_duration(text), std::chrono::milliseconds(50), std::chrono::hours(24));
             })
      .value("count", "N", "print N updates, one below the other, and exit",
             [&](const std::string& text) { frames = to_number(text, 1, UINT32_MAX); });
  const auto operands = call.parse(0, 1);

  const std::string title = fmt::format("farblk on {}, every {} s\n", printable(local_hostname()),
                                        std::chrono::duration<double>(interval).count());
  TopView view;
  view.update(states_of(programs.read("")));
  const Terminal::Frame frame = [&](const std::string& filter) {
    return title + view.frame(filter);
  };
  Terminal terminal(frames != UINT64_MAX, operands.empty() ? "" : operands[0]);
  if (terminal.is_full_screen()) terminal.show(frame);
  for (; frames > 0 && terminal.pause(interval); --frames) {
    try {
      view.update(states_of(programs.read("")));
    } catch (const Error& error) {
      // The program may only be restarting.
      terminal.show([text = title + "\n" + printable(error.what()) + "\n"](const std::string&) {
        return text;
      });
      continue;
    }
    terminal.show(frame);
  }
  return 0;
}

}  // namespace farblk::cli
