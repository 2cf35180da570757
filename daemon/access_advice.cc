#include "daemon/access_advice.h"

#include <algorithm>

#include "core/log.h"
#include "core/net/socket.h"
#include "daemon/exports/export_table.h"
#include "daemon/targets/targets.h"

namespace farblk {
namespace {

bool is_plain_network_listener(const std::string& listener) {
  const Uri uri = parse_listener(listener);
  if (uri.is_unix() || scheme_of(uri).has_tls) return false;
  if (!scheme_of(uri).is_stream) return true;  // It cannot tell a user even on this machine.
  return !std::ranges::all_of(resolve(uri.host, uri.port), &SocketAddress::is_local);
}

}  // namespace

bool lacks_rules(const ExportDefinition& definition) {
  return definition.spec.access.empty() && !definition.snapshot && !definition.spec.target.empty();
}

AccessAdvice::AccessAdvice(const std::vector<std::string>& listeners) {
  const auto plain = std::ranges::find_if(listeners, is_plain_network_listener);
  if (plain != listeners.end()) listener_ = *plain;
}

std::string AccessAdvice::text(std::string_view subject, std::string_view how) const {
  return fmt::format(
      "{} has no access rule, so no other machine may use it through {}; {}, where RULE is the "
      "clients' address or network, 'any' for all, or 'default' to leave it so",
      subject, listener_, how);
}

std::string AccessAdvice::about(const ExportDefinition& definition) const {
  if (!is_needed() || !lacks_rules(definition) || definition.origin == ExportOrigin::search_path)
    return "";
  if (definition.origin != ExportOrigin::settings)
    return text("it", fmt::format("run 'farblk export set {} allow=RULE'", definition.spec.name));
  return text("it", fmt::format("add allow=RULE {} {}",
                                definition.place == kCommandLine ? "on" : "at", definition.place));
}

std::string AccessAdvice::about_search_path(const std::optional<ExportSpec>& search_path) const {
  if (!is_needed() || !search_path || !search_path->access.empty()) return "";
  return text("the search path", "add ,allow=RULE after its folder");
}

void AccessAdvice::log_news(const ExportTable& table) {
  if (!is_needed()) return;
  const std::set<std::string> before = std::exchange(advised_, {});
  for (const auto& [name, entry] : table.named()) {
    if (!lacks_rules(entry)) continue;
    advised_.insert(name);
    if (!before.contains(name)) log::warning("export {}: {}", name, about(entry));
  }
  const std::string advice = about_search_path(table.search_path());
  if (!std::exchange(has_advised_on_search_path_, !advice.empty()) && !advice.empty())
    log::warning("{}", advice);
}

}  // namespace farblk
