#include "client/commands/diagnosing/path_trial.h"

#include <fmt/format.h>

#include "client/commands/table.h"
#include "core/loop/system_loop.h"
#include "core/net/socket.h"
#include "core/text.h"
#include "protocol/codec.h"
#include "protocol/rnbd.h"

namespace farblk::cli {
namespace {

constexpr const char* kResolveStep = "resolve";
constexpr const char* kConnectStep = "connect";
constexpr const char* kSmallStep = "small packets";
constexpr const char* kFullSizeStep = "full size";
constexpr const char* kLoadStep = "load";

class PathTrial {
 public:
  PathTrial(const ClientOptions& options, const ReportFinding& report)
      : report_(report),
        patience_(options.connect_timeout + 2 * options.path_timeout),
        is_routed_by_rdma_(Uri::parse(options.paths.front()).scheme == "rdma"),
        client_(loop_, options,
                {.connected = [this] { has_session_ = true; },
                 .path = [this](const PathEvent& event) { on_path(event); }}) {
    client_.set_max_reconnect_attempts(1);
  }

  // Each says whether its step has passed.
  bool connect(const std::string& addresses);
  bool try_small_request();
  bool try_full_size_requests();
  bool try_load(Duration time);

 private:
  void on_path(const PathEvent& event);
  bool fail(const std::string& step, const std::string& fix);
  void ask(bool is_write, std::size_t size, const std::function<void()>& answered = {});
  bool await_answers();
  std::optional<std::string> time_round_trip(bool is_write, std::size_t size);

  const ReportFinding& report_;
  Duration patience_;
  bool is_routed_by_rdma_;
  bool has_session_ = false;
  std::optional<PathInfo> route_;
  std::optional<PathEvent> failure_;
  int request_error_ = 0;
  std::size_t in_flight_ = 0;
  std::uint64_t answers_ = 0;
  SystemLoop loop_;
  Client client_;
  Buffer buffer_;
};

void PathTrial::on_path(const PathEvent& event) {
  if (event.kind == PathEvent::Kind::resolved) {
    route_ = event.path;
  } else if (event.kind != PathEvent::Kind::connected && !failure_) {
    failure_ = event;
  }
}

bool PathTrial::fail(const std::string& step, const std::string& fix) {
  const std::string why = failure_ ? failure_->path.last_error
                          : request_error_ != 0
                              ? "the server answered: " + errno_text(request_error_)
                              : "no answer came";
  report_(finding_from(why, Verdict::broken, step, fix));
  return false;
}

// An RDMA link tries small and full-size packets by itself, before it reports that it is up.
bool PathTrial::connect(const std::string& addresses) {
  loop_.run_until([&] { return has_session_ || failure_; }, std::chrono::hours(24));
  if (is_routed_by_rdma_ && !route_) {
    return fail(kResolveStep, "check that the address is on the RDMA network, and answers a ping");
  }
  const bool has_device = route_ && !route_->device.empty();
  report_(
      {Verdict::ok, kResolveStep,
       addresses + (route_ ? ", from " + route_->local_address : "") +
           (has_device ? fmt::format(" on {} port {}", route_->device, route_->device_port) : "")});

  const int error = failure_ && !has_session_ ? failure_->error : 0;
  if (error == ECOMM || error == EMSGSIZE) {
    report_({Verdict::ok, kConnectStep, "the server has accepted"});
    if (error == ECOMM) return fail(kSmallStep, "");
    report_({Verdict::ok, kSmallStep, "they pass both ways"});
    return fail(kFullSizeStep, "");
  }
  if (!has_session_) {
    return fail(kConnectStep, "check that the server listens there, and see its log");
  }
  const Peer& server = client_.peer();
  const Limits limits = client_.limits();
  report_({Verdict::ok, kConnectStep,
           fmt::format("{}, with {} slots of {}",
                       server.is_farblk ? "farblkd on " + server.hostname : "Linux's rnbd_server",
                       limits.queue_depth, format_size(limits.max_io_size))});
  buffer_ = client_.allocate(2 * std::size_t{limits.max_io_size});
  return true;
}

// Either server takes these with data of any size, and needs no open disk for them.
void PathTrial::ask(bool is_write, std::size_t size, const std::function<void()>& answered) {
  constexpr std::uint32_t kNoSuchDevice = UINT32_MAX;
  const rnbd::NumberMessage close{{rnbd::kClose}, kNoSuchDevice};
  const rnbd::SessionInfo greeting;
  const auto done = [this, answered](int error) {
    --in_flight_;
    ++answers_;
    if (error != 0) request_error_ = error;
    if (error == 0 && answered) answered();
  };
  const auto slot = client_.take_slot();
  const Bytes memory = buffer_.bytes();
  const int error = !slot      ? ENOBUFS
                    : is_write ? client_.write(*slot, wire_bytes(close), memory.first(size), done)
                               : client_.read(*slot, wire_bytes(greeting), memory.last(size), done);
  if (error == 0) ++in_flight_;
  if (error != 0) request_error_ = error;
}

bool PathTrial::await_answers() {
  while (in_flight_ != 0 && !failure_) {
    const std::uint64_t before = answers_;
    if (!loop_.run_until([&] { return answers_ != before || failure_; }, patience_)) return false;
  }
  return !failure_ && request_error_ == 0;
}

std::optional<std::string> PathTrial::time_round_trip(bool is_write, std::size_t size) {
  const TimePoint began = std::chrono::steady_clock::now();
  ask(is_write, size);
  if (!await_answers()) return std::nullopt;
  const Duration time = std::chrono::steady_clock::now() - began;
  return format_latency(static_cast<double>(time.count()));
}

bool PathTrial::try_small_request() {
  const auto time = time_round_trip(false, sizeof(rnbd::SessionInfo));
  if (!time) return fail(kSmallStep, "see the server's log");
  report_({Verdict::ok, kSmallStep, "a round trip took " + *time});
  return true;
}

bool PathTrial::try_full_size_requests() {
  const std::size_t size = client_.limits().max_io_size;
  const auto out = time_round_trip(true, size);
  const auto back = out ? time_round_trip(false, size) : std::nullopt;
  if (!back) {
    return fail(kFullSizeStep,
                fmt::format("large packets {} the server are lost: give both interfaces and every "
                            "hop between them the same MTU",
                            out ? "from" : "to"));
  }
  report_({Verdict::ok, kFullSizeStep,
           fmt::format("{} took {} to the server and {} from it", format_size(size), *out, *back)});
  return true;
}

bool PathTrial::try_load(Duration time) {
  const Limits limits = client_.limits();
  const std::uint32_t depth = std::min(limits.queue_depth, 32U);
  const std::uint64_t answers_before = answers_;
  const TimePoint began = std::chrono::steady_clock::now();
  Duration slowest{};
  bool is_write = false;
  std::function<void()> next = [&] {
    const TimePoint now = std::chrono::steady_clock::now();
    if (now - began >= time) return;
    is_write = !is_write;
    ask(is_write, limits.max_io_size, [&, now] {
      slowest = std::max<Duration>(slowest, std::chrono::steady_clock::now() - now);
      next();
    });
  };
  for (std::uint32_t i = 0; i < depth; ++i) next();
  if (!await_answers()) {
    return fail(kLoadStep,
                "the path loses packets under load: on RoCE, choose the lossless class with ?tos= "
                "and look at the switches' counters, or raise --path-timeout");
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
  const auto bytes = static_cast<double>((answers_ - answers_before) * limits.max_io_size);
  report_({Verdict::ok, kLoadStep,
           fmt::format("{} for {:.1f} s, half each way, at depth {}; the slowest request took {}",
                       format_throughput(bytes / taken.count()), taken.count(), depth,
                       format_latency(static_cast<double>(slowest.count())))});
  return true;
}

std::string addresses_of(const Uri& uri) {
  if (uri.query.contains("gid") && uri.scheme == "rdma") return uri.host;
  std::string text;
  for (const SocketAddress& address : resolve(uri.host, uri.port)) {
    text += (text.empty() ? "" : " or ") + address.host();
  }
  return text;
}

}  // namespace

void try_path(const std::string& uri, ClientOptions options, std::chrono::milliseconds load_time,
              const ReportFinding& report) {
  options.service = kBlockService;
  options.paths = {uri};
  options.peer_log_level = LogLevel::debug;
  try {
    PathTrial trial(options, report);
    if (trial.connect(addresses_of(Uri::parse(uri))) && trial.try_small_request() &&
        trial.try_full_size_requests()) {
      trial.try_load(load_time);
    }
  } catch (const Error& error) {
    report(finding_from(error.what(), Verdict::broken, kResolveStep, "check the address"));
  }
}

}  // namespace farblk::cli
