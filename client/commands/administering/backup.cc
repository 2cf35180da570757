// farblk backup.
#include "client/backup/backup.h"

#include <algorithm>
#include <csignal>
#include <cstring>

#include "client/commands/commands.h"
#include "client/commands/progress.h"
#include "client/commands/session_options.h"
#include "client/remote/errands.h"
#include "core/log.h"
#include "core/net/uri.h"
#include "core/process/signals.h"
#include "core/text.h"

namespace farblk::cli {
namespace {

// Numbers and dates sort by their values. A name that goes on with a word is of another series.
std::string last_beginning_with(const std::string& prefix,
                                const std::vector<ExportListing>& exports) {
  std::string last;
  for (const ExportListing& one : exports) {
    if (one.name.starts_with(prefix) &&
        one.name.find_first_of("0123456789", prefix.size()) == prefix.size() &&
        strverscmp(one.name.c_str(), last.c_str()) > 0)
      last = one.name;
  }
  if (!last.empty()) return last;
  throw Error(
      ENOENT, "cannot back up " + printable(prefix),
      "no snapshot that this client may read has that name followed by a digit",
      "give all that comes before the number, as in 'vm1@nightly-'; 'farblk list' shows them");
}

std::string summary_of(const Backup::Outcome& outcome, const Backup::Request& request,
                       const std::string& path) {
  const std::string verified = request.verifies ? ", and is verified" : "";
  if (!outcome.has_changed)
    return fmt::format("{} holds {} already{}", path, request.snapshot, verified);
  return fmt::format("{} holds {} now{}; {} were read", path, request.snapshot, verified,
                     format_size(outcome.read_bytes));
}

}  // namespace

int run_backup(Invocation& call) {
  Backup::Request request{.session = {.outage_limit = std::chrono::seconds(60)}};
  bool wants_latest = false;
  call.options()
      .flag("verify", "then compare all of the file with the snapshot", request.verifies)
      .flag("latest",
            "SNAPSHOT is a prefix: take the name that goes on with the highest number or date",
            wants_latest);
  call.offer_json();
  add_path_options(call.options(), request.session);
  add_session_options(call.options(), request.session);
  const std::vector<std::string> operands = call.parse(2, 2);
  request.snapshot = operands[0];
  if (request.snapshot.find('@') == std::string::npos || request.snapshot.size() > kMaxNameSize)
    call.reject(
        "it needs EXPORT@SNAPSHOT, since a disk that is in use changes while it is read; 'farblk "
        "snapshot create' takes one");
  if (operands[1].empty()) call.reject("the name of the file is empty");
  if (request.session.paths.empty()) call.reject("it needs --path");
  if (std::ranges::any_of(request.session.paths,
                          [](const std::string& path) { return Uri::parse(path).is_nbd(); }))
    call.reject(
        "NBD cannot tell snapshots by their ids, so --path must be tcp://, tls://, rdma:// or "
        "verbs://");

  SystemLoop loop;
  bool interrupted = false;
  const SignalWatcher signals(loop, {SIGINT, SIGTERM, SIGHUP}, [&](int) {
    if (std::exchange(interrupted, true)) _exit(1);  // The disk is keeping us waiting.
  });
  (void)std::signal(SIGXFSZ, SIG_IGN);  // A limit on the size of files then is an error like any.
  BackupFile file(operands[1]);
  if (wants_latest)
    request.snapshot = last_beginning_with(request.snapshot, fetch_exports(loop, request.session));
  Progress progress;
  request.progress = std::bind_front(&Progress::show, &progress);
  const Backup::Outcome outcome = Backup(loop, file, request, interrupted).run();
  progress.clear();
  call.report(outcome.has_changed,
              {{"snapshot", request.snapshot},
               {"file", file.path()},
               {"size", outcome.size},
               {"read_bytes", outcome.read_bytes},
               {"full", !outcome.why_in_full.empty()},
               {"why_full", outcome.why_in_full},
               {"kept_as", outcome.kept_as},
               {"verified", request.verifies}},
              {summary_of(outcome, request, file.path())});
  return 0;
}

}  // namespace farblk::cli
