#include "client/agent.h"

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "client/client_tree.h"
#include "core/log.h"
#include "core/text.h"

namespace farblk {

Agent::Agent(UringLoop& loop, const std::string& control_socket, ClientOptions defaults,
             Lifetime lifetime)
    : loop_(loop),
      defaults_(std::move(defaults)),
      lifetime_(lifetime),
      signals_(loop, {SIGTERM, SIGINT, SIGHUP},
               [this](int signal) {
                 // A closed terminal must not take a disk away.
                 signal == SIGHUP ? reload_keys() : terminate();
               }),
      control_(loop, control_socket, [this](tree::Directory& root) { list_client(root, *this); }),
      watchdog_(loop),
      report_status_(loop, [this] { report_status(); }) {}

void Agent::map(MappingOptions options, Mapping::Done started) {
  const std::string name = options.name;
  const std::string action = "cannot map " + printable(name);
  if (terminating_) throw Error(ESHUTDOWN, action, "the process is stopping");
  if (mappings_.contains(name)) throw Error(EEXIST, action, "a mapping has that name already");
  // A session opens an export once. The old mapping's writes and its close would hit the new one.
  for (const auto& [key, old] : leaving_) {
    if (old->options().export_name == options.export_name &&
        old->uplink() == sessions()[options.session.session_name]) {
      throw Error(EBUSY, action, "requests of its last mapping are still with the server",
                  "try again when the session's paths are up");
    }
  }

  // Emptied once it is called. Its address also stands for the mapping when the name no longer
  // does.
  const auto answer = std::make_shared<Mapping::Done>(std::move(started));
  MappingEvents events;
  events.ready = [this, name, answer] {
    (void)std::puts(mappings_.at(name)->address().c_str());
    (void)std::fflush(stdout);
    std::exchange(*answer, {})(nullptr);
  };
  events.changed = [this] { report_status_.schedule(); };
  events.ended = [this, name, answer](const Error* error) {
    leaving_[answer.get()] = std::move(mappings_.extract(name).mapped());
    on_ended(name, error, std::exchange(*answer, {}));
  };
  events.idle = [this, answer] {
    loop_.dispose(std::move(leaving_.extract(answer.get()).mapped()));
  };
  auto mapping = std::make_shared<Mapping>(
      loop_, control_.socket_path(), std::move(options),
      [this](const ClientOptions& wanted) { return connect(wanted); }, std::move(events));
  mappings_.emplace(name, std::move(mapping));
}

std::map<std::string, std::shared_ptr<Uplink>> Agent::sessions() const {
  std::map<std::string, std::shared_ptr<Uplink>> found;
  for (const auto& [name, mapping] : mappings_) {
    found.emplace(mapping->uplink()->session().session_name(), mapping->uplink());
  }
  return found;
}

std::shared_ptr<Uplink> Agent::connect(const ClientOptions& options) {
  const auto open = sessions();
  if (const auto found = open.find(options.session_name); found != open.end()) return found->second;
  if (options.paths.empty()) {
    throw Error(ENXIO, "cannot open the session " + printable(options.session_name),
                "a new session needs a path");
  }
  return std::make_shared<Uplink>(loop_, options);
}

void Agent::on_ended(const std::string& name, const Error* error, const Mapping::Done& unanswered) {
  if (error != nullptr) {
    log::error("{}", error->what());
    failed_ = failed_ || terminating_ || (lifetime_ == Lifetime::while_mapped && mappings_.empty());
  } else if (!terminating_) {
    log::info("mapping {}: unmapped", name);
  }
  const Error stopped(ECANCELED, "cannot map " + printable(name), "it was stopped meanwhile");
  if (unanswered) unanswered(error != nullptr ? error : &stopped);
  const auto in_use = sessions();
  for (const auto& [key, mapping] : leaving_) {
    if (!in_use.contains(mapping->options().session.session_name)) mapping->drop_requests();
  }
  report_status_.schedule();
  stop_if_finished();
}

void Agent::reload_keys() {
  for (const auto& [name, mapping] : mappings_) {
    try {
      mapping->reload_keys();
    } catch (const Error& error) {
      log::error("mapping {} keeps its old keys: {}", name, error.what());
    }
  }
}

void Agent::terminate() {
  terminating_ = true;
  systemd::notify_stopping();
  for (const auto& [name, mapping] : Mappings(mappings_)) mapping->terminate();
  stop_if_finished();
}

void Agent::stop_if_finished() {
  if (mappings_.empty() && (terminating_ || lifetime_ == Lifetime::while_mapped)) loop_.stop();
}

void Agent::announce_ready() {
  is_ready_ = true;
  systemd::notify_ready();
}

int Agent::run() {
  if (lifetime_ == Lifetime::until_signalled) announce_ready();
  loop_.run();
  // Requests that were given up still have to come back before their memory can go.
  loop_.run_until([this] { return leaving_.empty(); }, std::chrono::seconds(1));
  return failed_ ? 1 : 0;
}

void Agent::report_status() {
  std::string line;
  for (const auto& [name, mapping] : mappings_) {
    line += fmt::format("{}{}: {}", line.empty() ? "" : ", ", name, mapping->status());
  }
  if (std::exchange(status_line_, line) == line) return;
  // Not merely once it has started: a filesystem cannot be mounted from a blocked disk.
  const auto is_open = [](const auto& entry) { return entry.second->status() == "open"; };
  if (!is_ready_ && std::ranges::any_of(mappings_, is_open)) announce_ready();
  systemd::notify_status(line.empty() ? "No mappings" : line);
}

}  // namespace farblk
