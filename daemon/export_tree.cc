#include "daemon/export_tree.h"

#include <fmt/ranges.h>

#include <set>

#include "core/log.h"
#include "daemon/daemon.h"
#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

using tree::Directory;

void list_export_stats(Directory& out, const Export& offer) {
  const std::shared_ptr<DiskMeter>& meter = offer.meter;
  out.value("limit_delayed_requests", offer.throttle->delayed_requests());
  out.value("limit_wait_ns", offer.throttle->total_delay().count());
  for (const auto& [name, text] : attributes_of(meter->since_reset())) out.value(name, text);
  out.trigger("reset_all", [meter] { meter->reset(); });
}

void list_claims(Directory& out, Volume& volume) {
  const bool is_standby = volume.stands_by();
  for (const ClaimInfo& claim : volume.claims().holders()) {
    out.directory(claim.claimant.session, [claim, is_standby](Directory& one) {
      one.value("hostname", claim.claimant.hostname);
      one.value("address", claim.claimant.address);
      one.value("generation", claim.generation);
      one.value("state", is_standby ? "elsewhere" : claim.attached ? "attached" : "grace");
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
      if (offer->volume->gateway() == nullptr)
        throw Error(EROFS, "cannot release the claim", "this daemon only reads the disk");
      throw Error(EROFS, "cannot release the claim", "this gateway only stands by",
                  "do it on the one that serves; if that is dead, wait for the grace period");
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
}

// What is looked up once for all exports, so that listing them takes linear time.
struct Surroundings {
  std::vector<LoopDevice> loops = loop_devices();
  std::multiset<std::string> opened_over_nbd;
};

std::string_view origin_name(ExportOrigin origin) {
  constexpr std::array kNames{"settings", "attribute", "search-path", "stored"};
  return kNames.at(static_cast<std::size_t>(origin));
}

std::chrono::milliseconds oldest_request_of(Volume& volume) {
  const auto since = volume.gate().oldest_request();
  if (!since) return {};
  return std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() -
                                                               *since);
}

std::string_view status_of(const Daemon& daemon, const ExportEntry& entry) {
  if (!entry.offer) return "unavailable";
  if (daemon.exports().rules_of(entry) == nullptr) return "orphaned";
  Volume& volume = *entry.offer->volume;
  if (daemon.freezes().is_frozen(volume)) return "frozen";
  return oldest_request_of(volume) >= entry.offer->slow_request ? "stalled" : "available";
}

std::string text_of_rules(const std::vector<AccessRule>& rules) {
  std::string text;
  for (const AccessRule& rule : rules) text += (text.empty() ? "" : " ") + rule.text();
  return text;
}

void list_definition(Directory& out, const Daemon& daemon, const ExportEntry& entry) {
  const ExportSpec& spec = entry.spec;
  const AccessRules* rules = daemon.exports().rules_of(entry);
  out.value("name", spec.name);
  out.value("path", spec.target);
  out.value("origin", origin_name(entry.origin));
  out.value("defined_at", entry.place);
  out.value("options", fmt::to_string(fmt::join(spec.option_words(), ",")));
  out.value("sector_size", spec.sector_size);
  out.value("read_only", (entry.offer ? entry.offer->read_only : spec.read_only) ? "1" : "0");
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
  out.value("advice", daemon.advice().about(entry));
  if (!entry.snapshot) return;
  out.value("snapshot_of", entry.snapshot->export_name);
  out.value("taken_at", entry.snapshot->taken_at);
  out.value("pause_us", entry.snapshot->pause.count());
}

void list_export(Directory& out, Daemon& daemon, const ExportEntry& entry,
                 const Surroundings& around) {
  const std::string& name = entry.spec.name;
  list_definition(out, daemon, entry);
  out.value("status", status_of(daemon, entry));
  out.value("nbd_clients", around.opened_over_nbd.count(name));
  if (entry.origin != ExportOrigin::search_path && !entry.snapshot) {
    out.slow_trigger("remove_export",
                     [&daemon, name](const Done& done) { daemon.commands().withdraw(name, done); });
  }
  out.slow_trigger("accept_disk", [&daemon, entry](const Done& done) {
    if (entry.offer) entry.offer->volume->vitals.is_written_by_another = false;
    if (entry.origin != ExportOrigin::store) return done(nullptr);
    daemon.commands().accept_disk(entry.spec.name, done);
  });
  if (!entry.offer) return out.value("problem", entry.obstacle);

  Volume& volume = *entry.offer->volume;
  out.value("size_bytes", volume.geometry().size);
  if (const auto& space = volume.vitals.space) {
    out.value("allocated_bytes", space->allocated);
    out.value("pool_free_bytes", space->pool_free);
  }
  out.value("pool_nearly_full", volume.vitals.is_pool_nearly_full ? "1" : "0");
  out.value("block_size", volume.geometry().block_size);
  out.value("disk_id", volume.storage().id());
  out.value("sync_error", sync_error_of(volume));
  out.value("problem", VolumeSet::problem_of(volume, around.loops));
  if (const Gateway* gateway = volume.gateway()) {
    out.value("gateway_role", gateway->is_serving() ? "serving" : "standby");
    out.value("gateway_host", gateway->latest_host());
  }
  out.value("oldest_request_ms", oldest_request_of(volume).count());
  out.value("connections", entry.offer->meter->view_count());
  out.directory("claims",
                [offer = entry.offer](Directory& claims) { list_claims(claims, *offer->volume); });
  out.directory("stats",
                [offer = entry.offer](Directory& stats) { list_export_stats(stats, *offer); });
  list_export_actions(out, daemon, entry);
}

}  // namespace

void list_exports(Directory& out, Daemon& daemon) {
  const auto around = std::make_shared<Surroundings>();
  for (const auto& client : daemon.nbd_clients())
    around->opened_over_nbd.insert(client.export_name);
  for (const ExportEntry& entry : daemon.exports().entries()) {
    out.directory(entry.spec.name, [&daemon, entry, around](Directory& one) {
      list_export(one, daemon, entry, *around);
    });
  }
}

}  // namespace farblk
