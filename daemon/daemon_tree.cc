#include "daemon/daemon_tree.h"

#include <fmt/ranges.h>

#include "core/system.h"
#include "core/text.h"
#include "daemon/daemon.h"
#include "daemon/export_tree.h"
#include "daemon/exports/command_tree.h"

namespace farblk {
namespace {

using tree::Directory;

void act_on_session(Session session, const std::function<void(Session&)>& act) {
  run_on(EventLoop::of(session.loop()), [&] { act(session); });
}

std::string prefixed_address(const std::string& address) {
  return address.starts_with("gid:") ? address : "ip:" + address;
}

void list_server_path(Directory& out, const Session& session, const PathInfo& path) {
  out.value("hca_name", path.device);
  out.value("hca_port", path.device_port);
  out.value("src_addr", prefixed_address(path.peer.address));
  out.value("dst_addr", prefixed_address(path.local_address));
  out.value("state", path.connected ? "connected" : "disconnected");
  out.value("link", path.link);
  out.value("identity", path.peer.identity);
  out.trigger("disconnect", [session, id = path.id] {
    act_on_session(session, [id](Session& own) { own.disconnect_path(id); });
  });
  out.directory("stats", [session, path](Directory& folder) {
    const PathStats& stats = path.stats;
    folder.setting(
        "rdma",
        fmt::format("{} {} {} {}", stats.reads, stats.read_bytes, stats.writes, stats.write_bytes),
        [session, id = path.id](const std::string& text) {
          tree::require_one(text);
          act_on_session(session, [id](Session& own) { own.reset_stats(id); });
        });
    folder.value("in_flight", stats.in_flight);
    folder.value("checksum_errors", stats.checksum_errors);
    folder.value("work_requests", stats.work_requests);
    folder.value("doorbells", stats.doorbells);
  });
}

void list_server_session(Directory& out, const SessionReport& report) {
  out.value("hostname", report.peer.hostname);
  out.value("address", report.peer.address);
  out.value("identity", report.peer.identity);
  out.value("queue_depth", report.limits.queue_depth);
  out.value("max_io_size", report.limits.max_io_size);
  out.directory("paths", [report](Directory& paths) {
    for (const PathInfo& path : report.paths) {
      paths.directory(
          prefixed_address(path.peer.address) + "@" + prefixed_address(path.local_address),
          [session = report.session, path](Directory& one) {
            list_server_path(one, session, path);
          });
    }
  });
}

struct ExportUse {
  Session session;
  std::string session_name;
  OpenedExport opened;
};

void list_export_use(Directory& out, const ExportUse& use) {
  const AccessMode mode = use.opened.mode;
  const char* writing_mode = mode == AccessMode::migration ? "migration" : "rw";
  out.value("read_only", mode == AccessMode::read_only ? "1" : "0");
  out.value("access_mode", mode == AccessMode::read_only ? "ro" : writing_mode);
  out.value("mapping_path", use.opened.requested_name);
  out.trigger("force_close", [use] {
    act_on_session(use.session,
                   [&](Session& own) { BlockService::force_close(own, *use.opened.offer); });
  });
}

void list_opened_exports(Directory& out, const Daemon& daemon) {
  std::map<std::string, std::vector<ExportUse>> uses_by_export;
  for (const SessionReport& report : daemon.sessions()) {
    for (const OpenedExport& opened : report.opened) {
      uses_by_export[opened.offer->name].push_back({report.session, report.name, opened});
    }
  }
  for (const auto& named : uses_by_export) {
    const tree::Lister list_sessions = [uses = named.second](Directory& sessions) {
      for (const ExportUse& use : uses) {
        sessions.directory(use.session_name, [use](Directory& one) { list_export_use(one, use); });
      }
    };
    out.directory(named.first, [list_sessions](Directory& device) {
      device.directory("sessions", list_sessions);
    });
  }
}

void list_parameters(Directory& out, const Daemon& daemon) {
  const Settings& settings = daemon.settings();
  out.value("version", version());
  out.value("hostname", local_hostname());
  out.value("listen", fmt::to_string(fmt::join(daemon.listener_uris(), " ")));
  out.value("threads", daemon.thread_count());
  out.value("max_sessions", settings.sessions.max_sessions);
  out.value("sess_queue_depth", settings.sessions.limits.queue_depth);
  out.value("max_io_size", settings.sessions.limits.max_io_size);
  out.value("last_reload", daemon.last_reload());
  out.value("store_problem", daemon.store().problem());
  out.value("advice", daemon.advice().about_search_path(daemon.exports().search_path()));
  out.value("dev_search_path", settings.search_path ? settings.search_path->target : "");
}

}  // namespace

void list_daemon(Directory& root, Daemon& daemon) {
  root.slow_trigger("reload", [&daemon](Done done) { daemon.reload(std::move(done)); });
  root.slow_action("add_export", "Usage: echo NAME=TARGET[,OPTION]... > add_export",
                   [&daemon](const std::string& text, const Done& done) {
                     daemon.commands().add_until_stop(ExportSpec::parse(text), done);
                   });
  root.directory("parameters", [&daemon](Directory& out) { list_parameters(out, daemon); });
  root.directory("manage", [&daemon](Directory& out) {
    list_commands(out, daemon.commands(), daemon.freezes());
  });
  root.directory("exports", [&daemon](Directory& out) { list_exports(out, daemon); });
  root.directory("rtrs-server", [&daemon](Directory& out) {
    for (const SessionReport& report : daemon.sessions()) {
      out.directory(report.name, [report](Directory& one) { list_server_session(one, report); });
    }
  });
  root.directory("rnbd-server", [&daemon](Directory& module) {
    module.directory("ctl", [&daemon](Directory& control) {
      control.directory("devices", [&daemon](Directory& out) { list_opened_exports(out, daemon); });
    });
  });
}

}  // namespace farblk
