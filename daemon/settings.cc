#include "daemon/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>

#include "core/process/locations.h"
#include "core/system.h"
#include "core/text.h"
#include "metrics/server.h"
#include "sysfs-like-config/options.h"

namespace farblk {
namespace {

constexpr const char* kDefaultConfigFile = "/etc/farblk/farblkd.conf";
constexpr std::uint64_t kMostOfAnything = 1 << 20;

LogLevel to_log_level(const std::string& text) {
  const std::string word = to_lower(text);
  if (word == "error") return LogLevel::error;
  if (word == "warning") return LogLevel::warning;
  if (word == "info") return LogLevel::info;
  if (word == "debug") return LogLevel::debug;
  throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)),
              "expected error, warning, info or debug");
}

std::uint32_t to_io_size(const std::string& text) {
  const std::uint64_t size = to_size(text, kPageSize, 4 << 20);
  if (size % kPageSize == 0) return static_cast<std::uint32_t>(size);
  throw Error(EINVAL, fmt::format("bad value '{}'", printable(text)), "expected a multiple of 4K");
}

std::vector<std::string> export_files_beside(const std::string& config_file) {
  const std::string folder = folder_of(config_file) + "/exports.d";
  std::vector<std::string> files;
  for (const std::string& name : names_in_folder(folder)) {
    if (name.ends_with(".conf") && !name.starts_with('.'))
      files.push_back(fmt::format("{}/{}", folder, name));
  }
  return files;
}

using ExportsByName = std::map<std::string_view, const ExportSpec*>;

ExportsByName by_name(const std::vector<ExportSpec>& exports) {
  ExportsByName index;
  for (const ExportSpec& spec : exports) index.emplace(spec.name, &spec);
  return index;
}

// Fills in one Settings.
class SettingsReader {
 public:
  explicit SettingsReader(Settings& settings) : settings_(settings) {
    declare_reloadable();
    declare_fixed();
    declare_limits();
    options_
        .text("config", "FILE", "read settings from FILE; flags override it", settings.config_file)
        .flag("check", "check the settings and exit", settings.check)
        .flag("check-restart", "the same, and exit 3 if a restart would cut a client off",
              settings.check_restart)
        .flag("reload", "have the running daemon reload, and say what it did", settings.reload)
        .flag("version", "print the version", settings.version)
        .flag("help,h", "print this help", settings.help);
  }

  std::string help() const { return options_.help(); }

  void read_command_line() {
    const auto operands = options_.parse_command_line(settings_.arguments);
    if (operands.empty()) return;
    throw UsageError(printable(operands[0]), "unexpected argument",
                     "name a disk with --export NAME=TARGET");
  }

  void read_config_file() {
    const std::vector<IniSection> sections = read_ini(settings_.config_file);
    refuse_commands(sections.front());
    options_.read(sections.front());
    read_exports(sections);
    for (const std::string& file : export_files_beside(settings_.config_file)) {
      const std::vector<IniSection> more = read_ini(file);
      if (!more.front().entries.empty()) {
        throw Error(EINVAL, more.front().entries.front().place,
                    "a file in exports.d holds only [export.NAME] sections",
                    "move this line to " + printable(settings_.config_file));
      }
      read_exports(more);
    }
  }

 private:
  void read_exports(const std::vector<IniSection>& sections) {
    for (const IniSection& section : std::span(sections).subspan(1)) {
      if (section.kind != "export") {
        throw Error(EINVAL, section.place,
                    fmt::format("unknown section '{}'", printable(section.kind)),
                    "did you mean [export.NAME]?");
      }
      const auto [first, is_new] = places_in_files_.emplace(section.name, section.place);
      if (!is_new) throw defined_twice(section.name, section.place, first->second);
      ExportSpec spec = ExportSpec::from_section(section);
      // The command line overrides the files.
      if (settings_.export_places.emplace(spec.name, section.place).second)
        settings_.exports.push_back(std::move(spec));
    }
  }

  void add_export(ExportSpec spec) {
    if (!settings_.export_places.emplace(spec.name, kCommandLine).second) {
      throw Error(EEXIST, fmt::format("bad export '{}'", printable(spec.name)),
                  "another export has that name");
    }
    settings_.exports.push_back(std::move(spec));
  }

  static void refuse_commands(const IniSection& section) {
    for (const IniEntry& entry : section.entries) {
      for (const char* key :
           {"config", "check", "check-restart", "reload", "version", "help", "export"}) {
        if (entry.key != key) continue;
        throw Error(EINVAL, entry.place, fmt::format("'{}' is only for the command line", key),
                    entry.key == "export" ? "write an [export.NAME] section" : "remove it");
      }
    }
  }

  void declare_reloadable() {
    Settings& s = settings_;
    options_
        .list("listen", "URI",
              "tcp://, rdma://, tls://, verbs://, nbd://, nbds:// or nbd+unix:// (default: "
              "tcp://127.0.0.1:1234)",
              [&s](const std::string& text) { s.listen.push_back(parse_listener(text)); })
        .list("export", "NAME=TARGET[,OPTION]...",
              fmt::format("offer a file, block device or NBD URI; options: {}", kExportOptions),
              [this](const std::string& text) { add_export(ExportSpec::parse(text)); })
        .value(
            "search-path", "FOLDER[,OPTION]...", "offer whatever lies under FOLDER",
            [&s](const std::string& text) { s.search_path = ExportSpec::parse_search_path(text); })
        .text("psk-file", "FILE", "pre-shared keys for TLS, as NAME:HEX lines", s.tls.psk_file)
        .text("tls-certificates", "DIR", "ca-cert.pem, server-cert.pem and server-key.pem",
              s.tls.certificate_dir)
        .value("log-level", "LEVEL", "error, warning, info (default) or debug",
               [&s](const std::string& text) { s.log_level = to_log_level(text); });
  }

  void declare_fixed() {
    Settings& s = settings_;
    fixed("control", "SOCKET", "the control socket", s.control_socket, std::identity());
    fixed("state-dir", "DIR", "where claims, sync errors and added exports are kept",
          s.state_folder, std::identity());
    fixed("metrics", "HOST:PORT", "serve Prometheus metrics", s.metrics, to_metrics_address);
    count("threads", "worker threads (default: one per CPU, up to 8)", s.threads, 256);
    fixed("poll-us", "N", kPollHelp, s.poll_limit, to_poll_limit);
    count("queue-depth", "slots per session (default: 128)", s.targets.sessions.limits.queue_depth,
          4096);
    fixed("max-io-size", "SIZE", "data per slot (default: 128K)",
          s.targets.sessions.limits.max_io_size, to_io_size);
    fixed("claim-grace", "SECONDS", "how long a lost writer keeps its disk (default: 15)",
          s.claim_grace, to_duration);
    fixed("path-timeout", "SECONDS", "silence after which a path is dropped (default: 10)",
          s.targets.sessions.path_timeout, to_timeout);
    fixed("outage-limit", "SECONDS",
          "how long a direct client waits for room in a full pool, or for its disk after a restart "
          "(default: 600)",
          s.targets.outage_limit, to_timeout);
    fixed("upstream-outage-limit", "SECONDS",
          "how long I/O waits for a lost or silent NBD upstream (default: 600)",
          s.upstream_outage_limit, to_timeout);
    fixed("slow-request", "SECONDS", kSlowRequestHelp, s.slow_request, to_timeout);
  }

  void declare_limits() {
    ServerOptions& limits = settings_.targets.sessions;
    count("max-sessions", "(default: 4096)", limits.max_sessions);
    count("max-sessions-per-address", "(default: 2048)", limits.max_sessions_per_address);
    count("max-paths-per-session", "(default: 16)", limits.max_paths_per_session);
    count("max-connections-per-path", "(default: 1025)", limits.max_connections_per_path);
    count("max-nbd-connections", "(default: 4096)", settings_.targets.max_nbd_connections);
    count("max-nvme-connections", "(default: 4096)", settings_.targets.max_nvme_connections);
    count("max-handshakes", "unfinished ones (default: 1024)", limits.max_handshakes);
    fixed("handshake-timeout", "SECONDS", "(default: 10)", limits.handshake_timeout, to_timeout);
    fixed("max-registered-memory", "SIZE", "for the slots of all RDMA paths (default: 4G)",
          limits.max_registered_bytes,
          [](const std::string& text) { return to_size(text, 1 << 20, std::uint64_t{1} << 50); });
  }

  template <class Target, class Convert>
  void fixed(const char* name, const char* value_name, const char* help, Target& target,
             Convert convert) {
    options_.value(name, value_name, help, [this, name, &target, convert](const std::string& text) {
      target = convert(text);
      settings_.fixed_keys[name] = text;
    });
  }

  template <class Count>
  void count(const char* name, const char* help, Count& target,
             std::uint64_t most = kMostOfAnything) {
    fixed(name, "N", help, target,
          [most](const std::string& text) { return static_cast<Count>(to_number(text, 1, most)); });
  }

  Settings& settings_;
  std::map<std::string, std::string> places_in_files_;  // By the name of an export.
  Options options_;
};

}  // namespace

Settings Settings::load(const std::vector<std::string>& arguments) {
  Settings settings{.arguments = arguments};
  SettingsReader reader(settings);
  reader.read_command_line();
  if (settings.help || settings.version) return settings;
  const bool names_disks = !settings.exports.empty() || settings.search_path;
  if (settings.config_file.empty() && !names_disks && access(kDefaultConfigFile, F_OK) == 0) {
    settings.config_file = kDefaultConfigFile;
  }
  if (!settings.config_file.empty()) reader.read_config_file();
  settings.targets.sessions.tls = settings.tls;
  return settings;
}

std::string Settings::usage() {
  Settings unused;
  return "Usage: farblkd [--config FILE] [--listen URI]... [--export NAME=TARGET[,OPTION]...]...\n"
         "Offers files, block devices and NBD servers over RDMA, TCP and NBD. See farblkd(8).\n\n" +
         SettingsReader(unused).help();
}

std::vector<std::string> Settings::needing_restart(const Settings& earlier) const {
  std::vector<std::string> keys;
  for (const auto& [key, text] : fixed_keys) {
    const auto before = earlier.fixed_keys.find(key);
    if (before == earlier.fixed_keys.end() || before->second != text) keys.push_back(key);
  }
  for (const auto& [key, text] : earlier.fixed_keys) {
    if (!fixed_keys.contains(key)) keys.push_back(key);
  }
  return keys;
}

std::string Settings::describe_changes(const Settings& earlier) const {
  std::vector<std::string> changes;
  const ExportsByName before = by_name(earlier.exports);
  const ExportsByName after = by_name(exports);
  for (const ExportSpec& spec : exports) {
    const auto old = before.find(spec.name);
    if (old != before.end() && *old->second == spec) continue;
    changes.push_back((old != before.end() ? "changed export " : "added export ") + spec.name);
  }
  for (const ExportSpec& spec : earlier.exports) {
    if (!after.contains(spec.name)) changes.push_back("removed export " + spec.name);
  }
  if (search_path != earlier.search_path) changes.emplace_back("changed the search path");
  if (changes.empty()) changes.emplace_back("no export has changed");
  const auto note_listeners = [&](const std::string& verb, const Settings& with,
                                  const Settings& without) {
    for (const Uri& uri : with.listen) {
      if (std::ranges::count(without.listen, uri.to_string(), &Uri::to_string) == 0)
        changes.push_back(verb + " listener " + uri.to_string());
    }
  };
  note_listeners("added", *this, earlier);
  note_listeners("removed", earlier, *this);
  for (const std::string& key : needing_restart(earlier)) {
    changes.push_back(fmt::format("'{}' waits for a restart", key));
  }
  return fmt::to_string(fmt::join(changes, "; "));
}

std::vector<ExportDefinition> Settings::export_definitions() const {
  std::vector<ExportDefinition> definitions;
  definitions.reserve(exports.size());
  for (const ExportSpec& spec : exports)
    definitions.push_back({.spec = spec, .place = export_places.at(spec.name)});
  return definitions;
}

std::string Settings::control_socket_or_default() const {
  return control_socket.empty() ? default_control_socket("farblkd") : control_socket;
}

std::string Settings::state_folder_or_default() const {
  return state_folder.empty() ? default_state_folder() : state_folder;
}

}  // namespace farblk
