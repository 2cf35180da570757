#include "client/commands/session_options.h"

#include <fmt/format.h>

#include "client/kernel_syntax.h"
#include "core/net/uri.h"

namespace farblk::cli {
namespace {

std::string with_default(std::string_view help, std::chrono::milliseconds time) {
  return fmt::format("{} (default {})", help, std::chrono::duration<double>(time).count());
}

void add_timing(Options& options, const std::string& name, std::string_view help,
                std::chrono::milliseconds& target) {
  options.value(name, "SECONDS", with_default(help, target), [&target](const std::string& text) {
    target = to_duration(text);
    if (target.count() == 0 || target > std::chrono::hours(24)) {
      throw Error(EINVAL, fmt::format("bad value '{}'", text), "expected 1ms to a day");
    }
  });
}

}  // namespace

void add_session_options(Options& options, ClientOptions& target) {
  options.value("policy", "NAME", "round-robin, min-inflight (default) or min-latency",
                [&target](const std::string& text) { target.policy = parse_policy(text); });
  options.value(
      "outage-limit", "SECONDS",
      with_default("how long I/O waits with no path up, or 'forever'", target.outage_limit),
      [&target](const std::string& text) {
        target.outage_limit = to_lower(text) == "forever" ? kForever : to_duration(text);
      });
  add_timing(options, "path-timeout", "silence after which a path is given up",
             target.path_timeout);
  add_timing(options, "connect-timeout", "time for one attempt to connect", target.connect_timeout);
  add_timing(options, "reconnect-delay", "longest pause between attempts", target.reconnect_delay);
  options.flag("checksum", "protect headers and data with CRC32C", target.checksum);
  options.text("psk-file", "FILE", "pre-shared keys for tls:// and nbds://, as NAME:HEX lines",
               target.tls.psk_file);
  options.text("tls-certificates", "DIR", "X.509 certificates for tls:// and nbds://",
               target.tls.certificate_dir);
}

void add_path_options(Options& options, ClientOptions& target) {
  options.list("path", "URI",
               "a way to the server, once for each: tcp://HOST[:PORT], rdma://, tls://, verbs:// "
               "or [ip:SRC@]ip:DST; with ?standby, used only while no other is up",
               [&target](const std::string& text) {
                 (void)Uri::parse(text);
                 target.paths.push_back(text);
               });
  options.value("session", "NAME", "the session's name on the server",
                [&target](const std::string& text) {
                  check_session_name(text);
                  target.session_name = text;
                });
}

}  // namespace farblk::cli
