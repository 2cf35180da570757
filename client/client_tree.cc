#include "client/client_tree.h"

#include <fmt/format.h>

#include "client/agent.h"
#include "client/kernel_syntax.h"
#include "core/net/uri.h"
#include "core/text.h"
#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

using tree::Directory;

std::string kernel_address_of(const std::string& address) {
  return address.starts_with("gid:") ? address : "ip:" + address;
}

// A path that has not connected yet has only what its URI says.
std::string destination_of(const PathInfo& path) {
  if (!path.peer.address.empty()) return kernel_address_of(path.peer.address);
  const Uri uri = Uri::parse(path.uri);
  return (uri.query.contains("gid") ? "gid:" : "ip:") + uri.host;
}

std::string source_of(const PathInfo& path) {
  if (!path.local_address.empty()) return kernel_address_of(path.local_address);
  const Uri uri = Uri::parse(path.uri);
  const std::string any = uri.host.find(':') == std::string::npos ? "0.0.0.0" : "::";
  return (uri.query.contains("gid") ? "gid:" : "ip:") +
         (uri.query.contains("src") ? uri.value("src") : any);
}

void list_client_path_stats(Directory& out, Uplink& uplink, const PathInfo& path) {
  const PathStats& stats = path.stats;
  const tree::Write reset = [&uplink, id = path.id](const std::string& text) {
    tree::require_one(text);
    uplink.session().reset_stats(id);
  };
  out.setting("rdma",
              fmt::format("{} {} {} {} {} {}", stats.reads, stats.read_bytes, stats.writes,
                          stats.write_bytes, stats.in_flight, stats.failovers),
              reset);
  out.setting("reconnects", fmt::format("{} {}", stats.reconnects, stats.failed_reconnects), reset);
  // A session lives on one thread, so no completion is ever handled in the wrong place.
  std::string no_migrations;
  for (long cpu = sysconf(_SC_NPROCESSORS_CONF); cpu > 0; --cpu) no_migrations += "0 ";
  out.setting("cpu_migration_from", no_migrations, tree::require_one);
  out.setting("cpu_migration_to", no_migrations, tree::require_one);
  out.action("reset_all", "echo 1 to reset all statistics", reset);
  out.value("checksum_errors", stats.checksum_errors);
  out.value("work_requests", stats.work_requests);
  out.value("doorbells", stats.doorbells);
}

void list_client_path(Directory& out, Uplink& uplink, const PathInfo& path) {
  out.value("state", path.connected ? "connected" : "disconnected");
  out.value("hca_name", path.device);
  out.value("hca_port", path.device_port);
  out.value("src_addr", source_of(path));
  out.value("dst_addr", destination_of(path));
  out.value("cur_latency", fmt::format("{} ns", path.latency.count()));
  out.value("uri", path.uri);
  out.value("link", path.link);
  out.value("standby", path.standby ? "1" : "0");
  out.value("spare", uplink.is_spare(path.id) ? "1" : "0");
  const Error* refusal = uplink.refusal_of(path.id);
  out.value("last_error", refusal != nullptr ? refusal->what() : path.last_error);
  const std::uint32_t id = path.id;
  out.slow_action("reconnect", "Usage: echo 1 > reconnect",
                  [&uplink, id](const std::string& text, tree::Done done) {
                    tree::require_one(text);
                    uplink.reconnect_path(id, std::move(done));
                  });
  out.trigger("disconnect", [&uplink, id] { uplink.disconnect_path(id); });
  out.trigger("remove_path", [&uplink, id] { uplink.remove_path(id); });
  out.directory("stats", [&](Directory& stats) { list_client_path_stats(stats, uplink, path); });
}

void list_client_session(Directory& out, Uplink& uplink, std::uint16_t port) {
  Client& session = uplink.session();
  out.setting("mpath_policy", describe_policy(session.policy()),
              [&uplink](const std::string& text) { uplink.set_policy(parse_policy(text)); });
  out.setting("max_reconnect_attempts", std::to_string(session.max_reconnect_attempts()),
              [&session](const std::string& text) {
                session.set_max_reconnect_attempts(
                    text == "-1" ? -1 : static_cast<int>(to_number(text, 0, 9999)));
              });
  out.slow_action("add_path",
                  "Usage: echo [<source addr>@]<destination addr> > add_path\n\n"
                  "*addr ::= [ ip:<ipv4|ipv6> | gid:<gid> ]",
                  [&uplink, port](const std::string& text, tree::Done done) {
                    uplink.add_path(parse_path(text, port), std::move(done));
                  });
  out.value("state", session.is_connected() ? "connected" : "disconnected");
  out.value("hostname", session.peer().hostname);
  out.value("address", session.peer().address);
  out.value("queue_depth", session.limits().queue_depth);
  out.value("max_io_size", session.limits().max_io_size);
  out.directory("paths", [&uplink](Directory& paths) {
    for (const PathInfo& path : uplink.session().paths()) {
      paths.directory(source_of(path) + "@" + destination_of(path),
                      [&uplink, path](Directory& one) { list_client_path(one, uplink, path); });
    }
  });
}

void list_client_sessions(Directory& out, Agent& agent) {
  for (const auto& [name, mapping] : agent.mappings()) {
    Uplink& uplink = *mapping->uplink();
    const std::string& session_name = uplink.session().session_name();
    if (out.nodes().contains(tree::entry_name(session_name))) continue;
    out.directory(session_name, [&uplink, port = mapping->options().destination_port](
                                    Directory& one) { list_client_session(one, uplink, port); });
  }
}

std::string_view kernel_state_of(MappingStatus status) {
  if (status == MappingStatus::starting) return "init";
  if (status == MappingStatus::stopping) return "unmapped";
  return status == MappingStatus::open ? "open" : "closed";
}

// The size is the server's to change; this only lets a script written for the kernel confirm it.
void confirm_size(const Mapping& mapping, const std::string& text) {
  const int base = text.starts_with("0x") ? 16 : text.starts_with('0') ? 8 : 10;
  const auto sectors = parse_number(std::string_view(text).substr(base == 16 ? 2 : 0), base);
  const std::uint64_t actual = mapping.disk().geometry().size / 512;
  if (mapping.status() != MappingStatus::open)
    throw Error(ENOENT, "cannot resize", "the mapping is not open");
  if (sectors == actual) return;
  throw Error(EINVAL, "cannot resize", fmt::format("the server's disk has {} sectors", actual),
              "resize the export on the server, and the mapping follows");
}

void list_health(Directory& out, const Mapping& mapping) {
  using std::chrono::system_clock;
  const auto milliseconds = [](Duration time) {
    return std::chrono::duration_cast<std::chrono::milliseconds>(time).count();
  };
  const MappingHealth health = mapping.health();
  const Duration age = std::chrono::steady_clock::now() - health.since;
  out.value("status", name_of(health.status));
  out.value("problem", health.problem);
  out.value("status_since", system_clock::to_time_t(system_clock::now() - age));
  out.value("status_age_ms", milliseconds(age));
  out.value("oldest_request_ms", milliseconds(health.oldest_request));
  out.value("outage_ms", milliseconds(health.outage));
  out.value("all_outages_ms", milliseconds(health.all_outages));
  out.value("throttled", mapping.disk().is_throttled() ? "1" : "0");
  out.value("unflushed_bytes", mapping.disk().unflushed_bytes());
  out.value("replay", mapping.disk().replay_state());
  out.value("replays", mapping.disk().replays());
}

void list_mapping(Directory& out, Mapping& mapping) {
  const MappingOptions& options = mapping.options();
  const FirstQueue& disk = mapping.disk();
  out.value("state", kernel_state_of(mapping.status()));
  out.value("session", mapping.uplink()->session().session_name());
  out.value("mapping_path", options.export_name);
  out.value("access_mode", access_mode_name(options.mode));
  out.value("nr_poll_queues", "0");
  out.value("name", options.name);
  list_health(out, mapping);
  out.value("address", mapping.address());
  out.value("size_bytes", disk.geometry().size);
  out.value("disk_id", disk.evidence().disk_id);
  out.directory("stats", [&meter = mapping.volume().meter()](Directory& stats) {
    for (const auto& [name, text] : attributes_of(meter.since_reset())) stats.value(name, text);
    stats.trigger("reset_all", [&meter] { meter.reset(); });
  });
  out.value("advice", mapping.frontend().advice());
  out.directory("nbd-clients", [&mapping](Directory& clients) {
    for (const auto& [id, client] : mapping.frontend().nbd_clients())
      clients.values(std::to_string(id), attributes_of(client));
  });
  out.directory("queues", [&mapping](Directory& queues) {
    std::size_t index = 0;
    for (const QueueInfo& queue : mapping.volume().queues()) {
      queues.directory(std::to_string(index++), [queue](Directory& one) {
        one.value("session", queue.session_name);
        one.value("joined", queue.is_joined ? "1" : "0");
        one.value("requests", queue.requests);
      });
    }
  });
  out.slow_action("unmap_device", "Usage: echo <normal|force> > unmap_device",
                  [&mapping](const std::string& text, tree::Done done) {
                    if (text != "normal" && text != "force") {
                      throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)),
                                  "write normal or force");
                    }
                    mapping.unmap(text == "force", std::move(done));
                  });
  const tree::SlowWrite resume = [&mapping](const std::string& text, tree::Done done) {
    tree::require_one(text);
    mapping.resume(std::move(done));
  };
  out.slow_action("resume", "Usage: echo 1 > resume", resume);
  // Kernel scripts write this as a matter of routine, so it must not override a block.
  out.slow_action("remap_device", "Usage: echo <1> > remap_device",
                  [&mapping](const std::string& text, const tree::Done& done) {
                    tree::require_one(text);
                    const MappingStatus status = mapping.status();
                    if (status == MappingStatus::open)
                      throw Error(EALREADY, "cannot remap", "it is open");
                    if (status == MappingStatus::blocked) {
                      throw Error(ESTALE, "cannot remap", mapping.disk().problem()->what());
                    }
                    done(nullptr);  // It reopens by itself as soon as a path is up.
                  });
  out.action("resize", "Usage: echo <new size in sectors> > resize",
             [&mapping](const std::string& text) { confirm_size(mapping, text); });
}

void map_device(Agent& agent, const std::string& line, tree::Done done) {
  MappingOptions options = parse_map_device(line, agent.defaults());
  const std::string& session = options.session.session_name;
  for (const auto& [name, other] : agent.mappings()) {
    if (other->options().session.session_name != session) continue;
    options.destination_port = other->options().destination_port;
  }
  if (options.name.empty()) {
    options.name = options.export_name;
    if (agent.has_mapping(options.name)) options.name += "@" + session;
  }
  agent.map(std::move(options), std::move(done));
}

void list_client_control(Directory& out, Agent& agent) {
  out.slow_action(
      "map_device",
      "Usage: echo \"sessname=NAME path=[ip:SRC@]ip:DST|URI [path=...] "
      "device_path=EXPORT [dest_port=PORT] [access_mode=ro|rw|migration] [name=MAPPING] "
      "[device=DEVICE|nbd=URI|vhost=SOCKET] [socket_group=GROUP] [socket_mode=MODE] "
      "[serial=TEXT] [queues=N]\" > map_device",
      [&agent](const std::string& line, tree::Done done) {
        map_device(agent, line, std::move(done));
      });
  out.directory("devices", [&agent](Directory& devices) {
    for (const auto& entry : agent.mappings()) {
      Mapping& mapping = *entry.second;
      const MappingOptions& options = mapping.options();
      devices.directory(
          options.export_name + "@" + options.session.session_name, [&mapping](Directory& device) {
            device.directory("rnbd", [&](Directory& one) { list_mapping(one, mapping); });
          });
    }
  });
}

}  // namespace

void list_client(Directory& root, Agent& agent) {
  root.directory("rnbd-client", [&agent](Directory& module) {
    module.directory("ctl", [&agent](Directory& out) { list_client_control(out, agent); });
  });
  root.directory("rtrs-client", [&agent](Directory& out) { list_client_sessions(out, agent); });
}

}  // namespace farblk
