#include "client/commands/watching/status_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/text.h"

namespace farblk::cli {
namespace {

constexpr std::size_t kMostSessionsInOverview = 4;

std::string age_in(const Folder& folder, std::string_view milliseconds) {
  const std::uint64_t age = folder.number(milliseconds);
  const std::uint64_t minutes = age / 60'000;
  if (age == 0) return "";
  if (minutes < 2) return fmt::format("{:.1f} s", static_cast<double>(age) / 1e3);
  if (minutes < 120) return fmt::format("{} min", minutes);
  return minutes / 60 < 48 ? fmt::format("{} h", minutes / 60)
                           : fmt::format("{} d", minutes / 60 / 24);
}

// Empty if the mapping is healthy.
std::string trouble_of(const Folder& mapping) {
  const std::string& problem = mapping.text("problem");
  std::string text = mapping.text("status");
  if (text == "open") return problem;
  if (const std::string age = age_in(mapping, "status_age_ms"); !age.empty()) text += " for " + age;
  if (const std::string age = age_in(mapping, "oldest_request_ms"); !age.empty())
    text += ", oldest request " + age;
  return problem.empty() ? text : text + ": " + problem;
}

std::string role_of(const ProgramState& program) {
  return program.is_daemon() ? "server" : "client";
}

// The attribute has fewer values, on which scripts rely.
std::string shown_status_of(const Folder& one) {
  const std::string& status = one.text("status");
  if (status != "available" && status != "open") return status;
  if (is_under_way(one.at("move"))) return "moving";
  if (one.number("throttled") != 0) return "throttled";
  return one.text("gateway_role") == "standby" ? "standby" : status;
}

std::string news_of_limit(const Folder& one) {
  if (one.number("throttled") == 0) return "";
  std::string limits;
  if (one.number("iops") != 0) limits = "iops=" + one.text("iops");
  if (one.number("bps") != 0)
    limits +=
        (limits.empty() ? "" : " and ") + format_throughput(static_cast<double>(one.number("bps")));
  const double wait = 1e3 * static_cast<double>(one.number("limit_wait_us"));
  return fmt::format("requests wait {}for its limit of {}",
                     wait == 0 ? "" : format_latency(wait) + " ", limits);
}

std::string news_of_move(const Folder& one) {
  const Folder& move = one.at("move");
  if (move.text("state") == "failed") return "its last move has failed: " + move.text("error");
  if (!is_under_way(move)) return "";
  return fmt::format("moving to {}: {}, with {} copied and at most {} left", move.text("target"),
                     move.text("state"), format_size(move.number("copied_bytes")),
                     format_size(move.number("left_bytes")));
}

}  // namespace

void StatusReport::Notes::add(std::string_view kind, const std::string& name,
                              const std::string& text) {
  if (text.empty()) return;
  lines.push_back(printable(fmt::format("{} {}: {}", kind, name, text)));
  records.push_back({{"kind", std::string(kind)}, {"name", name}, {key, text}});
}

StatusReport::StatusReport(const std::vector<std::string>& names) {
  for (const std::string& name : names) names_.insert(printable(name));
  unknown_names_ = names_;
}

bool StatusReport::is_wanted(std::initializer_list<std::string> known_as) {
  bool is_named = false;
  for (const std::string& name : known_as) {
    if (name.empty() || !names_.contains(name)) continue;
    unknown_names_.erase(name);
    is_named = true;
  }
  return is_named || names_.empty();
}

void StatusReport::add(const ProgramState& program) {
  if (names_.empty()) {
    const std::string& last_reload = program.root.text("parameters/last_reload");
    if (last_reload.starts_with("refused")) problems_.add("last", "reload", last_reload);
    problems_.add("program", program.socket, program.root.text("parameters/store_problem"));
    advice_.add("program", program.socket, program.root.text("parameters/advice"));
  }
  std::map<std::string, std::size_t> snapshots;
  for (const Folder& one : program.exports()) ++snapshots[one.text("snapshot_of")];
  std::set<std::string> sessions;
  for (const Folder& one : program.exports()) {
    if (!is_wanted({one.text("name"), one.text("snapshot_of")})) continue;
    add_export(program, one, snapshots[one.text("name")]);
    for (const Folder& use :
         program.root.at("rnbd-server/ctl/devices").at(one.name()).at("sessions").children())
      sessions.insert(use.name());
  }
  add_nbd_clients(program, program.root);
  add_nvme_controllers(program);
  for (const Folder& device : program.mappings()) {
    const Folder& one = device.at("rnbd");
    if (!is_wanted({one.text("name"), one.text("mapping_path"), one.text("address")})) continue;
    add_mapping(program, one);
    sessions.insert(tree::entry_name(one.text("session")));
  }
  for (const Folder& session : program.sessions()) {
    if (!is_wanted({session.name()}) && !sessions.contains(session.name())) continue;
    add_session(program, session);
    for (const Folder& path : session.at("paths").children()) add_path(program, session, path);
  }
}

void StatusReport::add(const Programs::Census::Silence& program) {
  problems_.add("program", program.socket,
                program.code == ECONNREFUSED
                    ? "it is not running; if it was killed, start it again or delete that socket"
                    : program.message);
}

void StatusReport::add(const UnitTrouble& trouble) {
  problems_.add("unit", trouble.unit, trouble.problem);
}

Record StatusReport::json() const {
  Record record;
  for (const Section* section :
       {&exports_, &mappings_, &nbd_clients_, &nvme_controllers_, &sessions_, &paths_})
    record.push_back({section->key, section->records});
  record.push_back({"problems", problems_.records});
  record.push_back({"advice", advice_.records});
  return record;
}

std::string StatusReport::text(std::size_t columns) const {
  std::string text;
  const auto add_paragraph = [&](const std::string& paragraph) {
    if (!paragraph.empty()) text += (text.empty() ? "" : "\n") + paragraph;
  };
  const auto add_lines = [&](const std::vector<std::string>& lines) {
    std::string paragraph;
    for (const std::string& line : lines) paragraph += wrap(line, columns);
    add_paragraph(paragraph);
  };
  add_lines(problems_.lines);
  add_lines(advice_.lines);
  const bool has_many_sessions =
      names_.empty() && sessions_.records.size() > kMostSessionsInOverview;
  for (const Section* section :
       {&exports_, &mappings_, &nbd_clients_, &nvme_controllers_, &sessions_, &paths_}) {
    if (section->table.empty() ||
        (has_many_sessions && (section == &sessions_ || section == &paths_)))
      continue;
    add_paragraph(section->table.text(columns));
  }
  if (has_many_sessions) {
    add_lines(
        {fmt::format("{} sessions have {} paths; 'farblk status NAME' shows those of one disk.",
                     sessions_.records.size(), paths_.records.size())});
  }
  if (!names_.empty()) add_lines(details_);
  if (exports_.records.empty() && mappings_.records.empty() && sessions_.records.empty())
    add_paragraph("Nothing is exported or mapped.\n");
  return text;
}

void StatusReport::add_export(const ProgramState& program, const Folder& one,
                              std::size_t snapshots) {
  std::vector<Record> claims;
  std::string writers;
  for (const Folder& claim : one.at("claims").children()) {
    claims.push_back({{"session", claim.name()},
                      {"hostname", claim.text("hostname")},
                      {"address", claim.text("address")},
                      {"state", claim.text("state")}});
    writers += (writers.empty() ? "" : ", ") + claim.name() +
               (claim.text("state") == "grace" ? " (lost)" : "");
  }
  if (claims.size() > 2) writers = fmt::format("{} sessions", claims.size());
  const bool read_only = one.number("read_only") != 0;
  const bool shared = one.number("shared") != 0;
  const std::string& status = one.text("status");
  const bool is_unavailable = status == "unavailable";
  // The overview only counts snapshots.
  if (!is_snapshot(one) || !names_.empty() || status != "available") {
    exports_.table.add({one.text("name"), shown_status_of(one),
                        is_unavailable ? "" : format_size(one.number("size_bytes")),
                        read_only ? "ro"
                        : shared  ? "shared"
                                  : "rw",
                        snapshots == 0 ? "" : std::to_string(snapshots), writers,
                        one.text("path")});
  }
  if (names_.contains(one.text("name")))
    details_.push_back(fmt::format("{} is on {}", one.text("name"), one.text("path")));
  exports_.records.push_back(
      {{"name", one.text("name")},
       {"path", one.text("path")},
       {"size", one.number("size_bytes")},
       {"read_only", read_only},
       {"shared", shared},
       {"nbd_clients", one.number("nbd_clients")},
       {"status", status},
       {"claims", claims},
       {"gateway_role", one.text("gateway_role")},
       {"sync_error", one.text("sync_error")},
       {"problem", one.text("problem")},
       {"throttled", one.number("throttled") != 0},
       {"moving_to", is_under_way(one.at("move")) ? one.text("move/target") : ""},
       {"control", program.socket}});
  note_troubles_of_export(one);
}

void StatusReport::note_troubles_of_export(const Folder& one) {
  const std::string& sync_error = one.text("sync_error");
  const std::string& status = one.text("status");
  const bool is_unavailable = status == "unavailable";
  problems_.add("export", one.text("name"),
                sync_error.empty() ? "" : "flushes fail until clear_sync_error: " + sync_error);
  problems_.add("export", one.text("name"),
                (is_unavailable ? "unavailable: " : "") + one.text("problem"));
  if (one.number("pool_nearly_full") != 0 && one.text("problem").empty()) {
    problems_.add("export", one.text("name"),
                  fmt::format("its pool is nearly full: {} are free",
                              format_size(one.number("pool_free_bytes"))));
  }
  for (const std::string& advice : {one.text("advice"), news_of_limit(one), news_of_move(one)})
    advice_.add("export", one.text("name"), advice);
  for (const Folder& host : one.at("hosts").children()) {
    if (host.text("refused") != "overtaken" || host.number("has_written") == 0) continue;
    advice_.add(
        "export", one.text("name"),
        fmt::format("the host {} at {} is refused, since it has lost the disk while it was away; "
                    "once it has disconnected or restarted, run 'farblk export accept {}'",
                    host.text("name"), host.text("address"), one.text("name")));
  }
  if (status != "stalled") return;
  problems_.add("export", one.text("name"),
                "stalled, oldest request " + age_in(one, "oldest_request_ms"));
}

void StatusReport::add_mapping(const ProgramState& program, const Folder& one) {
  mappings_.table.add({one.text("name"), shown_status_of(one),
                       format_size(one.number("size_bytes")), one.text("access_mode"),
                       one.text("mapping_path"), one.text("replay"), one.text("address")});
  details_.push_back(fmt::format("{} is at {}", one.text("name"), one.text("address")));
  mappings_.records.push_back({{"name", one.text("name")},
                               {"status", one.text("status")},
                               {"status_since", one.number("status_since")},
                               {"status_age_ms", one.number("status_age_ms")},
                               {"oldest_request_ms", one.number("oldest_request_ms")},
                               {"unflushed_bytes", one.number("unflushed_bytes")},
                               {"replay", one.text("replay")},
                               {"replays", one.number("replays")},
                               {"size", one.number("size_bytes")},
                               {"access_mode", one.text("access_mode")},
                               {"export", one.text("mapping_path")},
                               {"session", one.text("session")},
                               {"address", one.text("address")},
                               {"problem", one.text("problem")},
                               {"throttled", one.number("throttled") != 0},
                               {"control", program.socket}});
  if (one.number("throttled") != 0)
    advice_.add("mapping", one.text("name"), "requests wait for its export's limits on the server");
  problems_.add("mapping", one.text("name"), trouble_of(one));
  advice_.add("mapping", one.text("name"), one.text("advice"));
  add_nbd_clients(program, one);
}

// The connections of one client share a line.
void StatusReport::add_nbd_clients(const ProgramState& program, const Folder& parent) {
  std::map<std::array<std::string, 5>, std::uint64_t> counts;
  for (const Folder& one : parent.at("nbd-clients").children()) {
    ++counts[{one.text("address"), one.text("identity"), one.text("export"), one.text("state"),
              one.text("survives_restart")}];
  }
  for (const auto& [client, connections] : counts) {
    const auto& [address, identity, export_name, state, survives] = client;
    if (program.is_daemon() &&
        !is_wanted({export_name, export_name.substr(0, export_name.rfind('@'))}))
      continue;
    nbd_clients_.table.add({identity.empty() ? address : fmt::format("{} ({})", address, identity),
                            export_name, program.is_daemon() ? "daemon" : "mapping",
                            std::to_string(connections), state,
                            survives == "1" ? "goes on" : "is cut off"});
    nbd_clients_.records.push_back({{"address", address},
                                    {"identity", identity},
                                    {"export", export_name},
                                    {"role", role_of(program)},
                                    {"connections", connections},
                                    {"state", state},
                                    {"survives_restart", survives == "1"},
                                    {"control", program.socket}});
  }
}

void StatusReport::add_nvme_controllers(const ProgramState& program) {
  for (const Folder& one : program.root.at("nvme-controllers").children()) {
    const std::string& name = one.text("export");
    if (!is_wanted({name, name.substr(0, name.rfind('@'))})) continue;
    nvme_controllers_.table.add({one.text("host"), one.text("address"), name, one.text("queues"),
                                 one.text("path"), one.text("access")});
    Record& record = nvme_controllers_.records.emplace_back();
    for (const char* key : {"host", "address", "identity", "export", "path", "access"})
      record.push_back({key, one.text(key)});
    record.push_back({"queues", one.number("queues")});
    record.push_back({"control", program.socket});
  }
}

void StatusReport::add_session(const ProgramState& program, const Folder& one) {
  const auto& paths = one.at("paths").children();
  const std::uint64_t up = std::ranges::count_if(
      paths, [](const Folder& path) { return path.text("state") == "connected"; });
  const std::uint64_t in_flight = traffic_of_session(one).in_flight;
  const std::string policy(split(one.text("mpath_policy"), ' ').front());
  sessions_.table.add({one.name(), role_of(program),
                       std::string(trim(one.text("hostname") + " " + one.text("address"))),
                       fmt::format("{}/{}", up, paths.size()),
                       fmt::format("{}/{}", in_flight, one.text("queue_depth")), policy});
  sessions_.records.push_back({{"name", one.name()},
                               {"role", role_of(program)},
                               {"hostname", one.text("hostname")},
                               {"address", one.text("address")},
                               {"paths_up", up},
                               {"queue_depth", one.number("queue_depth")},
                               {"in_flight", in_flight},
                               {"policy", policy},
                               {"control", program.socket}});
}

void StatusReport::add_path(const ProgramState& program, const Folder& session, const Folder& one) {
  const Traffic traffic = traffic_of_path(one);
  const std::uint64_t latency = one.number("cur_latency");
  const bool standby = one.number("standby") != 0;
  const bool connected = one.text("state") == "connected";
  const bool spare = one.number("spare") != 0;
  paths_.table.add({one.name(), role_of(program), one.text("link"),
                    connected && standby ? "standby"
                    : spare              ? "spare"
                                         : one.text("state"),
                    latency == 0 || !connected ? "" : format_latency(static_cast<double>(latency)),
                    format_size(traffic.read_bytes), format_size(traffic.write_bytes)});
  paths_.records.push_back({{"name", one.name()},
                            {"session", session.name()},
                            {"role", role_of(program)},
                            {"link", one.text("link")},
                            {"uri", one.text("uri")},
                            {"state", one.text("state")},
                            {"standby", standby},
                            {"spare", spare},
                            {"latency_ns", latency},
                            {"reads", traffic.reads},
                            {"read_bytes", traffic.read_bytes},
                            {"writes", traffic.writes},
                            {"write_bytes", traffic.write_bytes},
                            {"in_flight", traffic.in_flight},
                            {"failovers", one.number("stats/rdma", 5)},
                            {"reconnects", one.number("stats/reconnects")},
                            {"last_error", one.text("last_error")},
                            {"control", program.socket}});
  if (connected || spare) return;
  const std::string& why = one.text("last_error");
  problems_.add(
      "path", one.text("uri"),
      fmt::format("down in session {}{}{}", session.name(), why.empty() ? "" : ": ", why));
}

}  // namespace farblk::cli
