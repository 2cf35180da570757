#include <fmt/format.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>

#include "client/bench/bench_target.h"
#include "client/commands/json.h"
#include "client/commands/session_options.h"
#include "client/commands/table.h"
#include "core/net/uri.h"
#include "core/process/signals.h"
#include "core/text.h"
#include "vhost/load_client.h"

namespace farblk::cli {
namespace {

constexpr std::uint64_t kMostBenchMemory = std::uint64_t{4} << 30;

struct BenchRequest {
  std::string export_name, vhost_socket;
  ClientOptions session{.outage_limit = std::chrono::seconds(10)};
  std::string pattern = "randread";
  Load load;
  std::chrono::milliseconds time{5000};
  std::size_t sessions = 1;
  bool destroy_data = false, json = false, progress = false;
};

double in_seconds(Duration time) { return std::chrono::duration<double>(time).count(); }

void add_load_options(Options& options, BenchRequest& request) {
  Load& load = request.load;
  options.value("rw", "PATTERN", "read, write, randread (default) or randwrite",
                [&](const std::string& text) {
                  load.random = text.starts_with("rand");
                  const std::string direction = text.substr(load.random ? 4 : 0);
                  if (direction != "read" && direction != "write") {
                    throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)),
                                "expected read, write, randread or randwrite");
                  }
                  load.writes = direction == "write";
                  request.pattern = text;
                });
  options.flag("destroy-data", "allow writing, which overwrites the disk's contents",
               request.destroy_data);
  options.value(
      "bs", "SIZE", "the size of each request (default 4K)",
      [&](const std::string& text) { load.block_size = to_size(text, 1, kUsualMaxTransfer); });
  options.value("depth", "N", "requests in flight per session (default 32)",
                [&](const std::string& text) { load.depth = to_number(text, 1, 65536); });
  options.value("seconds", "N", "how long to run (default 5)",
                [&](const std::string& text) { request.time = to_duration(text); });
  options.value("sessions", "N", "sessions, NBD connections or NVMe queues (default 1)",
                [&](const std::string& text) { request.sessions = to_number(text, 1, 100'000); });
  options.value(
      "flush-every", "N", "follow every Nth write with a flush",
      [&](const std::string& text) { load.flush_every = to_number(text, 0, UINT32_MAX); });
  options.flag("progress", "show progress even if standard error is no terminal", request.progress);
  options.flag("json", "print the result as JSON", request.json);
}

void parse_bench_request(Invocation& call, BenchRequest& request) {
  add_load_options(call.options(), request);
  add_path_options(call.options(), request.session);
  call.options().text("vhost", "SOCKET", "play a virtual machine on this vhost-user-blk socket",
                      request.vhost_socket);
  add_session_options(call.options(), request.session);
  const auto operands = call.parse(0, 1);
  auto& paths = request.session.paths;
  if (!operands.empty()) {
    const bool is_uri = (operands[0].starts_with("nbd") || operands[0].starts_with("nvme")) &&
                        operands[0].find("://") != std::string::npos;
    (is_uri ? paths.emplace_back() : request.export_name) = operands[0];
  }
  if (!request.vhost_socket.empty()) {
    if (!operands.empty() || !paths.empty() || request.session.checksum || request.sessions > 1) {
      call.reject("--vhost goes with no export, --path, --checksum or --sessions");
    }
    if (request.load.depth > vhost::kDeepestLoad) {
      call.reject(fmt::format("with --vhost, --depth must not pass {}", vhost::kDeepestLoad));
    }
  } else if (paths.empty()) {
    call.reject("it needs a --path to the server");
  } else if (!as_foreign_server(paths.back()) && !as_foreign_server(paths.front())) {
    if (request.export_name.empty()) call.reject("the export is not named");
  } else if (paths.size() > 1 || request.session.checksum) {
    call.reject("an NBD server or NVMe target has one path and no checksums");
  }
  if (request.load.writes && !request.destroy_data) {
    call.reject(fmt::format("--rw {} overwrites the disk; add --destroy-data if you mean it",
                            request.pattern));
  }
  if (request.time.count() == 0) call.reject("--seconds must be above zero");
  if (request.load.memory_size() * request.sessions > kMostBenchMemory) {
    call.reject("--bs times --depth times --sessions must not pass 4 GiB");
  }
}

// Empty if the load suits the disk.
std::string misfit(const Load& load, const Geometry& geometry) {
  if (load.writes && geometry.read_only) return "the disk is read-only";
  if (geometry.size < load.block_size) return "the disk is smaller than --bs";
  if (load.block_size % geometry.block_size == 0) return "";
  return fmt::format("--bs must be a multiple of the disk's block size, {}", geometry.block_size);
}

void allow_many_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

// A line on standard error each second: redrawn on a terminal, and added otherwise.
class BenchProgress {
 public:
  BenchProgress(EventLoop& loop, const BenchRequest& request, const Tally& tally)
      : loop_(loop), request_(request), tally_(tally), timer_(loop, [this] { show(); }) {
    if (on_terminal_ || request.progress) timer_.start(std::chrono::seconds(1));
  }
  ~BenchProgress() {
    if (on_terminal_) (void)std::fputs("\r\033[K", stderr);
  }

 private:
  void show() {
    const std::uint64_t count = tally_.latency.count();
    const double iops = static_cast<double>(count - std::exchange(shown_count_, count)) /
                        in_seconds(loop_.now() - std::exchange(shown_at_, loop_.now()));
    const std::string line = fmt::format(
        "{:.0f} of {} s: {} IOPS, {}", in_seconds(loop_.now() - began_), in_seconds(request_.time),
        format_count(iops), format_throughput(iops * request_.load.block_size));
    (void)std::fprintf(stderr, on_terminal_ ? "\r\033[K%s" : "%s\n", line.c_str());
    timer_.start(std::chrono::seconds(1));
  }

  EventLoop& loop_;
  const BenchRequest& request_;
  const Tally& tally_;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  TimePoint began_ = std::chrono::steady_clock::now(), shown_at_ = began_;
  std::uint64_t shown_count_ = 0;
  Timer timer_;
};

void report_bench(const BenchRequest& request, const Tally& tally, double seconds,
                  double connect_seconds) {
  const Histogram& latency = tally.latency;
  const auto count = static_cast<double>(latency.count());
  const double iops = count / seconds;
  const double bytes_per_second = iops * request.load.block_size;
  const auto at = [&](double fraction) {
    return static_cast<double>(latency.percentile(fraction));
  };
  Record microseconds;
  std::string latencies;
  for (const auto& [name, nanoseconds] :
       {std::pair{"mean", static_cast<double>(latency.sum()) / count},
        {"p50", at(0.5)},
        {"p90", at(0.9)},
        {"p99", at(0.99)},
        {"p99.9", at(0.999)},
        {"max", static_cast<double>(latency.max())}}) {
    microseconds.push_back({name, std::round(nanoseconds) / 1000});
    latencies +=
        fmt::format("{}{} {}", latencies.empty() ? "" : ", ", name, format_latency(nanoseconds));
  }
  if (request.json) {
    return print_json({{"rw", request.pattern},
                       {"block_size", std::uint64_t{request.load.block_size}},
                       {"depth", std::uint64_t{request.load.depth}},
                       {"sessions", request.sessions},
                       {"connect_seconds", connect_seconds},
                       {"seconds", seconds},
                       {"requests", latency.count()},
                       {"flushes", tally.flushes},
                       {"iops", iops},
                       {"bytes_per_second", bytes_per_second},
                       {"latency_us", microseconds}});
  }
  print(
      fmt::format("load        {} of {} at depth {}, for {:.1f} s\n"
                  "sessions    {}, connected in {}\n"
                  "IOPS        {:.0f}\n"
                  "throughput  {}\n"
                  "latency     {}\n",
                  request.pattern, format_size(request.load.block_size), request.load.depth,
                  seconds, request.sessions, format_latency(connect_seconds * 1e9), iops,
                  format_throughput(bytes_per_second), latencies));
}

}  // namespace

int run_bench(Invocation& call) {
  BenchRequest request;
  parse_bench_request(call, request);
  allow_many_descriptors();

  SystemLoop loop;
  Tally tally;
  const SignalWatcher signals(loop, {SIGINT, SIGTERM}, [&](int) {
    if (std::exchange(tally.stopping, true)) _exit(1);  // The server is keeping us waiting.
  });
  std::deque<LoadGenerator> generators;  // They outlive the disks, which may hold their requests.
  const TimePoint began_connecting = std::chrono::steady_clock::now();
  BenchTarget target = request.vhost_socket.empty()
                           ? BenchTarget(loop, request.export_name, request.session, request.load,
                                         request.sessions, tally.stopping)
                           : BenchTarget(loop, request.vhost_socket, request.load);
  const Duration connect_time = std::chrono::steady_clock::now() - began_connecting;
  for (Disk* disk : target.disks()) {
    if (const std::string why = misfit(request.load, disk->geometry()); !why.empty()) {
      target.close();
      throw Error(EINVAL, "cannot run the benchmark", why);
    }
    generators.emplace_back(*disk, request.load, tally, generators.size() << 48);
  }

  const TimePoint began = std::chrono::steady_clock::now();
  {
    const BenchProgress progress(loop, request, tally);
    for (LoadGenerator& generator : generators) generator.start();
    loop.run_until([&] { return tally.stopping; }, request.time);
    tally.stopping = true;
    if (!loop.run_until([&] { return tally.in_flight == 0; }, std::chrono::minutes(10))) {
      throw Error(ETIMEDOUT, "the benchmark failed", "the server does not answer");
    }
  }
  if (tally.error != 0)
    throw Error(tally.error, fmt::format("a {} failed", request.load.writes ? "write" : "read"));
  target.close();
  report_bench(request, tally, in_seconds(tally.last_completion - began), in_seconds(connect_time));
  return 0;
}

}  // namespace farblk::cli
