#include "daemon/daemon_tree.h"

#include <set>

#include "core/log.h"
#include "core/system.h"
#include "core/text.h"
#include "daemon/daemon.h"
#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

using tree::Directory;
using ExportEntry = ExportTable::Entry;

void append_word(std::string& text, std::string_view word) {
  text.append(text.empty() ? "" : " ").append(word);
}

void list_export_stats(Directory& out, const std::shared_ptr<DiskMeter>& meter) {
  for (const auto& [name, text] : attributes_of(meter->since_reset())) out.value(name, text);
  out.trigger("reset_all", [meter] { meter->reset(); });
}

void list_claims(Directory& out, const Claims& claims) {
  for (const ClaimInfo& claim : claims.holders()) {
    out.directory(claim.claimant.session, [claim](Directory& one) {
      one.value("hostname", claim.claimant.hostname);
      one.value("address", claim.claimant.address);
      one.value("generation", claim.generation);
      one.value("state", claim.attached ? "attached" : "grace");
    });
  }
}

std::string sync_error_of(Volume& volume) {
  std::string fault = VolumeSet::storage_of(volume).fault();
  return fault.empty() && volume.syncs().error() != 0 ? errno_text(volume.syncs().error()) : fault;
}

void list_export_actions(Directory& out, Daemon& daemon, const ExportEntry& entry) {
  const std::shared_ptr<const Export>& offer = entry.offer;
  out.slow_trigger("release_claim", [offer](const Done& done) {
    // The stored claims may then be those of another daemon.
    if (!offer->volume->claims().keeps_record()) {
      throw Error(EROFS, "cannot release the claim", "this daemon only reads the disk");
    }
    log::warning("export {}: an operator releases its claims", offer->name);
    offer->volume->claims().release_all(done);
  });
  out.slow_trigger("clear_sync_error", [offer](const Done& done) {
    log::warning("export {}: an operator clears its sync error", offer->name);
    VolumeSet::storage_of(*offer->volume).clear_fault();
    offer->volume->syncs().clear_error(
        [keep_open = offer, done](const Error* error) { done(error); });
  });
  out.slow_action("resize", "Usage: echo <SIZE|auto> > resize",
                  [&daemon, offer](const std::string& text, const Done& done) {
                    std::optional<std::uint64_t> size;
                    if (text != "auto") size = to_size(text, 0, INT64_MAX);
                    if (size && offer->read_only)
                      throw Error(EROFS, "cannot resize a read-only export");
                    daemon.resize(offer->volume, size, done);
                  });
  if (entry.origin == ExportTable::Origin::search_path) return;
  out.trigger("remove_export", [&daemon, offer] { daemon.remove_export(offer->name); });
}

// What is looked up once for all exports, so that listing them takes linear time.
struct Surroundings {
  std::vector<LoopDevice> loops = loop_devices();
  std::multiset<std::string> opened_over_nbd;
};

void list_export(Directory& out, Daemon& daemon, const ExportEntry& entry,
                 const Surroundings& around) {
  const Export& offer = *entry.offer;
  const Storage& storage = offer.volume->storage();
  std::string rules;
  for (const AccessRule& rule : entry.spec.allow) append_word(rules, rule.text());
  out.value("name", offer.name);
  out.value("path", entry.spec.target);
  out.value("size_bytes", offer.volume->geometry().size);
  out.value("block_size", offer.volume->geometry().block_size);
  out.value("sector_size", entry.spec.sector_size);
  out.value("disk_id", storage.id());
  out.value("read_only", offer.read_only ? "1" : "0");
  out.value("shared", offer.shared ? "1" : "0");
  out.value("direct", entry.spec.direct ? "1" : "0");
  out.value("allow", rules);
  out.value("sync_error", sync_error_of(*offer.volume));
  out.value("problem", VolumeSet::storage_of(*offer.volume).problem(around.loops));
  out.value("nbd_clients", around.opened_over_nbd.count(offer.name));
  out.directory("claims",
                [entry](Directory& claims) { list_claims(claims, entry.offer->volume->claims()); });
  out.directory("stats",
                [meter = offer.meter](Directory& stats) { list_export_stats(stats, meter); });
  list_export_actions(out, daemon, entry);
}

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
  std::string uris;
  for (const std::string& uri : daemon.listener_uris()) append_word(uris, uri);
  out.value("version", version());
  out.value("hostname", local_hostname());
  out.value("listen", uris);
  out.value("threads", daemon.thread_count());
  out.value("max_sessions", settings.sessions.max_sessions);
  out.value("sess_queue_depth", settings.sessions.limits.queue_depth);
  out.value("max_io_size", settings.sessions.limits.max_io_size);
  out.value("last_reload", daemon.last_reload());
  out.value("dev_search_path", settings.search_path ? settings.search_path->target : "");
}

}  // namespace

void list_daemon(Directory& root, Daemon& daemon) {
  root.slow_trigger("reload", [&daemon](Done done) { daemon.reload(std::move(done)); });
  root.slow_action("add_export", "Usage: echo NAME=TARGET[,OPTION]... > add_export",
                   [&daemon](const std::string& text, const Done& done) {
                     daemon.add_export(ExportSpec::parse(text), done);
                   });
  root.directory("parameters", [&daemon](Directory& out) { list_parameters(out, daemon); });
  root.directory("exports", [&daemon](Directory& out) {
    const auto around = std::make_shared<Surroundings>();
    for (const auto& client : daemon.nbd_clients())
      around->opened_over_nbd.insert(client.export_name);
    for (const ExportEntry& entry : daemon.exports()) {
      out.directory(entry.offer->name, [&daemon, entry, around](Directory& one) {
        list_export(one, daemon, entry, *around);
      });
    }
  });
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
