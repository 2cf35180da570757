#include "daemon/export_tree.h"

#include <fmt/ranges.h>

#include <set>

#include "core/log.h"
#include "daemon/daemon.h"
#include "daemon/exports/command_tree.h"
#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

using tree::Directory;

void list_export_stats(Directory& out, const Export& exported) {
  const std::shared_ptr<DiskMeter>& meter = exported.meter;
  out.value("limit_delayed_requests", exported.throttle->delayed_requests());
  out.value("limit_wait_ns", exported.throttle->total_delay().count());
  for (const auto& [name, text] : attributes_of(meter->since_reset())) out.value(name, text);
  out.trigger("reset_all", [meter] { meter->reset(); });
}

void list_claims(Directory& out, Volume& volume) {
  const bool is_standby = volume.is_served_elsewhere();
  for (const ClaimInfo& claim : volume.claims().holders()) {
    out.directory(claim.claimant.session, [claim, is_standby](Directory& one) {
      one.value("hostname", claim.claimant.hostname);
      one.value("address", claim.claimant.address);
      one.value("generation", claim.generation);
      one.value("state", is_standby ? "elsewhere" : claim.attached ? "attached" : "grace");
    });
  }
}

void list_hosts(Directory& out, Volume& volume) {
  for (const HostBook::Host& host : volume.claims().hosts().all()) {
    out.values(host.name, {{"name", host.name},
                           {"address", host.address},
                           {"has_written", host.has_written ? "1" : "0"},
                           {"unflushed",
                            host.has_unflushed_writes && volume.storage()->has_cache() ? "1" : "0"},
                           {"refused", std::string(name_of(host.bar))}});
  }
}

void list_export_actions(Directory& out, Daemon& daemon, const ExportEntry& entry) {
  const std::shared_ptr<const Export>& exported = entry.exported;
  out.slow_trigger("release_claim", [exported](const Done& done) {
    exported->volume->release_claims(done);
    log::warning("export {}: an operator releases its claims", exported->name);
  });
  out.slow_trigger("clear_sync_error", [exported](const Done& done) {
    log::warning("export {}: an operator clears its sync error", exported->name);
    exported->volume->storage()->clear_fault();
    exported->volume->syncs().clear_error(
        [keep_open = exported, done](const Error* error) { done(error); });
  });
  out.slow_action("resize", "Usage: echo <[+]SIZE|auto> > resize",
                  [&daemon, entry](const std::string& text, const Done& done) {
                    daemon.exports().resize(entry, parse_growth(text), done);
                  });
}

void list_move(Directory& out, const MoveReport& report) {
  constexpr std::array kStates{"preparing", "copying", "catching-up", "switching",
                               "done",      "failed",  "cancelled"};
  out.value("state", kStates.at(static_cast<std::size_t>(report.state)));
  out.value("target", report.target);
  out.value("size_bytes", report.size);
  out.value("copied_bytes", report.copied_bytes);
  out.value("left_bytes", report.left_bytes);
  out.value("pause_us", report.pause / std::chrono::microseconds(1));
  out.value("error", report.failure ? report.failure->what() : "");
  out.value("errno", report.failure ? report.failure->code() : 0);
}

std::string advice_on(Daemon& daemon, const ExportEntry& entry) {
  if (entry.place_of_disk() == entry.spec.target) return daemon.advice().about(entry);
  return fmt::format("it has moved to {}, but {} still names {}; keep that until {}",
                     entry.place_of_disk(), entry.place, entry.spec.target,
                     entry.origin == ExportOrigin::store ? "the daemon has stored the change"
                                                         : "you have changed the path there");
}

// What is looked up once for all exports, so that listing them takes linear time.
struct Surroundings {
  std::vector<LoopDevice> loops = loop_devices();
  std::vector<Target::ExportLister> of_targets;
};

std::string_view origin_name(ExportOrigin origin) {
  constexpr std::array kNames{"settings", "attribute", "search-path", "stored"};
  return kNames.at(static_cast<std::size_t>(origin));
}

std::chrono::milliseconds oldest_request_of(Volume& volume) {
  const auto since = volume.stack().gate().oldest_request();
  if (!since) return {};
  return std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() -
                                                               *since);
}

std::string_view status_of(Daemon& daemon, const ExportEntry& entry) {
  if (!entry.exported) return "unavailable";
  if (rules_of(daemon.exports().table(), entry) == nullptr) return "orphaned";
  Volume& volume = *entry.exported->volume;
  if (daemon.exports().freezes().is_frozen(volume)) return "frozen";
  return oldest_request_of(volume) >= entry.exported->slow_request ? "stalled" : "available";
}

std::string text_of_rules(const std::vector<AccessRule>& rules) {
  std::string text;
  for (const AccessRule& rule : rules) text += (text.empty() ? "" : " ") + rule.text();
  return text;
}

void list_definition(Directory& out, Daemon& daemon, const ExportEntry& entry) {
  const ExportSpec& spec = entry.spec;
  const AccessRules* rules = rules_of(daemon.exports().table(), entry);
  out.value("name", spec.name);
  out.value("path", entry.place_of_disk());
  out.value("defined_path", spec.target);
  out.value("id", spec.id);
  out.value("format", spec.is_raw ? "raw" : "");
  out.value("origin", origin_name(entry.origin));
  out.value("defined_at", entry.place);
  out.value("options", fmt::to_string(fmt::join(spec.option_words(), ",")));
  out.value("sector_size", spec.sector_size);
  out.value("read_only", (entry.exported ? entry.exported->read_only : spec.read_only) ? "1" : "0");
  out.value("shared", spec.shared ? "1" : "0");
  out.value("direct", spec.direct ? "1" : "0");
  out.value("sync", spec.sync ? "1" : "0");
  out.value("no_trim", spec.no_trim ? "1" : "0");
  out.value("on_full", spec.waits_for_room ? "wait" : "fail");
  out.value("iops", spec.limits.requests_per_second);
  out.value("bps", spec.limits.bytes_per_second);
  out.value("burst_ms", spec.limits.burst.count());
  out.value("allow", rules != nullptr ? text_of_rules(rules->writers) : "");
  out.value("allow_ro", rules != nullptr ? text_of_rules(rules->readers) : "");
  out.value("advice", advice_on(daemon, entry));
  if (!entry.snapshot) return;
  out.value("snapshot_of", entry.snapshot->export_name);
  out.value("taken_at", entry.snapshot->taken_at);
  out.value("taken_at_us",
            entry.snapshot->taken_at * std::micro::den + entry.snapshot->taken_at_fraction);
  out.value("rotates", entry.snapshot->rotates ? "1" : "0");
  out.value("pause_us", entry.snapshot->pause.count());
}

void list_export(Directory& out, Daemon& daemon, const ExportEntry& entry,
                 const Surroundings& around) {
  const std::string& name = entry.spec.name;
  list_definition(out, daemon, entry);
  out.value("status", status_of(daemon, entry));
  for (const auto& list_of_target : around.of_targets)
    list_of_target(out, name, entry.exported.get());
  if (entry.origin != ExportOrigin::search_path && !entry.snapshot) {
    out.slow_trigger("remove_export", [&daemon, name](const Done& done) {
      daemon.exports().commands().remove(name, ExportCommands::Removal::of_any_kind, done);
    });
  }
  out.slow_trigger("accept_disk", [&daemon, entry](const Done& done) {
    if (entry.exported && !entry.exported->volume->claims().rolling_back_to().empty())
      return daemon.exports().snapshots().abandon_rollback(entry.spec.name, done);
    if (entry.exported) entry.exported->volume->vitals.is_written_by_another = false;
    if (entry.origin != ExportOrigin::store) return done(nullptr);
    daemon.exports().commands().accept_disk(entry.spec.name, done);
  });
  if (!entry.exported) return out.value("problem", entry.obstacle);

  Volume& volume = *entry.exported->volume;
  out.value("size_bytes", volume.geometry().size);
  if (const auto& space = volume.vitals.space) {
    out.value("allocated_bytes", space->allocated);
    out.value("pool_free_bytes", space->pool_free);
  }
  out.value("pool_nearly_full", volume.vitals.is_pool_nearly_full ? "1" : "0");
  out.value("block_size", volume.geometry().block_size);
  out.value("disk_id", volume.id());
  out.value("moves", volume.notes().placement.moves);
  out.value("sync_error", volume.sync_error());
  out.value("problem", volume.problem(around.loops));
  for (const auto& [attribute, text] : volume.further_attributes()) out.value(attribute, text);
  out.value("oldest_request_ms", oldest_request_of(volume).count());
  const Throttle& throttle = *entry.exported->throttle;
  const bool is_throttled = throttle.is_biting(std::chrono::steady_clock::now());
  out.value("throttled", is_throttled ? "1" : "0");
  out.value("limit_wait_us",
            is_throttled ? throttle.last_delay() / std::chrono::microseconds(1) : 0);
  if (const auto report = daemon.exports().moves().report_on(name))
    out.directory("move", [report = *report](Directory& move) { list_move(move, report); });
  out.value("connections", entry.exported->meter->view_count());
  out.directory("claims", [exported = entry.exported](Directory& claims) {
    list_claims(claims, *exported->volume);
  });
  if (!volume.claims().hosts().all().empty()) {
    out.directory("hosts", [exported = entry.exported](Directory& hosts) {
      list_hosts(hosts, *exported->volume);
    });
  }
  out.directory("stats", [exported = entry.exported](Directory& stats) {
    list_export_stats(stats, *exported);
  });
  list_export_actions(out, daemon, entry);
}

}  // namespace

void list_exports(Directory& out, Daemon& daemon) {
  const auto around = std::make_shared<Surroundings>();
  for (const auto& target : daemon.targets()) {
    if (auto lister = target->export_lister()) around->of_targets.push_back(std::move(lister));
  }
  for (const ExportEntry& entry : daemon.exports().table().entries()) {
    out.directory(entry.spec.name, [&daemon, entry, around](Directory& one) {
      list_export(one, daemon, entry, *around);
    });
  }
}

}  // namespace farblk
