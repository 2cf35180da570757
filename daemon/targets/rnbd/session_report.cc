#include "daemon/targets/rnbd/session_report.h"

#include "core/loop/worker.h"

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
  std::string session_name;
  OpenedExport opened;
};

void list_export_use(Directory& out, const ExportUse& use) {
  const AccessMode mode = use.opened.mode;
  const char* writing_mode = mode == AccessMode::migration ? "migration" : "rw";
  out.value("read_only", mode == AccessMode::read_only ? "1" : "0");
  out.value("access_mode", mode == AccessMode::read_only ? "ro" : writing_mode);
  out.value("mapping_path", use.opened.requested_name);
  // With all its queues, or the mapping would take it for an accident, and join again.
  out.trigger("force_close", [attachment = use.opened.attachment] { attachment->close(false); });
}

void list_opened_exports(Directory& out, const std::vector<SessionReport>& reports) {
  std::map<std::string, std::vector<ExportUse>> uses_by_export;
  for (const SessionReport& report : reports) {
    for (const OpenedExport& opened : report.opened) {
      uses_by_export[opened.attachment->exported().name].push_back({report.name, opened});
    }
  }
  for (const auto& named : uses_by_export) {
    const tree::Lister list_uses = [uses = named.second](Directory& sessions) {
      for (const ExportUse& use : uses) {
        sessions.directory(use.session_name, [use](Directory& one) { list_export_use(one, use); });
      }
    };
    out.directory(named.first,
                  [list_uses](Directory& device) { device.directory("sessions", list_uses); });
  }
}

struct SessionFigures {
  std::string name;
  Peer peer;
  std::vector<PathInfo> paths;
};

void describe_session(MetricSheet& sheet, const SessionFigures& report) {
  const MetricLabels labels{{"session", report.name},
                            {"hostname", report.peer.hostname},
                            {"address", report.peer.address}};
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

}  // namespace

SessionReport SessionReport::of(const Session& session) {
  const auto* state = session.state<BlockSession>();
  return {session,         session.name(),
          session.peer(),  session.limits(),
          session.paths(), state != nullptr ? state->opened() : std::vector<OpenedExport>()};
}

void list_sessions(Directory& root, const std::function<std::vector<SessionReport>()>& reports) {
  root.directory("rtrs-server", [reports](Directory& out) {
    for (const SessionReport& report : reports())
      out.directory(report.name, [report](Directory& one) { list_server_session(one, report); });
  });
  root.directory("rnbd-server", [reports](Directory& module) {
    module.directory("ctl", [reports](Directory& control) {
      control.directory("devices",
                        [reports](Directory& out) { list_opened_exports(out, reports()); });
    });
  });
}

// The result keeps no session and no export.
std::function<void(MetricSheet&)> measure_sessions(std::vector<SessionReport> reports) {
  std::vector<SessionFigures> figures;
  figures.reserve(reports.size());
  for (SessionReport& report : reports)
    figures.push_back({std::move(report.name), std::move(report.peer), std::move(report.paths)});
  return [figures = std::move(figures)](MetricSheet& sheet) {
    sheet.gauge("sessions", "Open sessions.", {}, figures.size());
    for (const SessionFigures& one : figures) describe_session(sheet, one);
  };
}

}  // namespace farblk
