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

void list_parameters(Directory& out, Daemon& daemon) {
  const Settings& settings = daemon.settings();
  out.value("version", version());
  out.value("hostname", local_hostname());
  out.value("listen", fmt::to_string(fmt::join(daemon.listener_uris(), " ")));
  out.value("threads", daemon.thread_count());
  out.value("max_sessions", settings.targets.sessions.max_sessions);
  out.value("sess_queue_depth", settings.targets.sessions.limits.queue_depth);
  out.value("max_io_size", settings.targets.sessions.limits.max_io_size);
  out.value("last_reload", daemon.last_reload());
  out.value("store_problem", daemon.exports().store().problem());
  out.value("advice", daemon.advice().about_search_path(daemon.exports().table().search_path()));
  out.value("dev_search_path", settings.search_path ? settings.search_path->target : "");
}

}  // namespace

void list_daemon(Directory& root, Daemon& daemon) {
  root.slow_trigger("reload", [&daemon](Done done) { daemon.reload(std::move(done)); });
  root.slow_action("add_export", "Usage: echo NAME=TARGET[,OPTION]... > add_export",
                   [&daemon](const std::string& text, const Done& done) {
                     daemon.exports().add({.spec = ExportSpec::parse(text), .is_stored = false},
                                          done);
                   });
  root.directory("parameters", [&daemon](Directory& out) { list_parameters(out, daemon); });
  root.directory("manage", [&daemon](Directory& out) { list_commands(out, daemon.exports()); });
  root.directory("exports", [&daemon](Directory& out) { list_exports(out, daemon); });
  for (const auto& target : daemon.targets()) target->list(root);
}

}  // namespace farblk
