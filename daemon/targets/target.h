// One protocol by which clients reach the daemon's disks. It gets each from Attachments::attach().
#pragma once

#include "core/fd.h"
#include "core/net/uri.h"
#include "core/process/fd_store.h"
#include "daemon/exports/attachments.h"
#include "farblk/server.h"
#include "metrics/sheet.h"
#include "sysfs-like-config/tree.h"

namespace farblk {

struct TargetSettings {
  ServerOptions
      sessions;  // Its keys and its limits on peers and handshakes hold for all protocols.
  std::size_t max_nbd_connections = 4096, max_nvme_connections = 4096;
  Duration outage_limit = std::chrono::seconds(600);  // For clients that have none of their own.
};

struct TargetSetup {
  EventLoop& control;
  std::vector<EventLoop*> workers;  // They stop before a target is destroyed.
  Attachments& attachments;
  TargetSettings settings;
};

// Control thread only.
class Target {
 public:
  virtual ~Target() = default;

  struct Listening {
    Uri uri;                          // With the port that it got.
    std::shared_ptr<void> accepting;  // Destroy it to stop, and before the target.
  };
  // `socket` listens already, if the scheme is of that kind. Throws.
  virtual Listening listen(const Uri& uri, Fd socket) = 0;
  // At the start, once all listeners are there: goes on with the connections of a predecessor.
  virtual void take_up(systemd::FdStore& /*store*/) {}
  // What to print for a listener, if the daemon has these exports.
  virtual std::vector<Uri> uris_to_use(const Uri& listener,
                                       std::span<const std::string> /*exports*/) const {
    return {listener};
  }
  // The keys are loaded already. It drops the clients that they no longer admit.
  virtual void reload_tls(const TlsOptions& /*tls*/) {}
  // Before stop(): gives systemd the connections whose clients would not come back by themselves.
  virtual void hand_over() {}
  // Answers what has arrived. `done` runs once its clients have gone.
  virtual void stop(std::function<void()> done) = 0;

  virtual std::string status() const = 0;  // Such as "sessions: 3". It may be empty.
  virtual void list(tree::Directory& /*root*/) const {}
  // The result adds its attributes to the directory of an export, which is null while unavailable.
  using ExportLister =
      std::function<void(tree::Directory&, const std::string& name, const Export*)>;
  virtual ExportLister export_lister() const { return {}; }
  // It copies its figures. The result runs on another thread, and makes metrics of them.
  virtual std::function<void(MetricSheet&)> measure() const = 0;
};

struct TargetKind {
  std::span<const Scheme> schemes;  // Of its listeners.
  std::unique_ptr<Target> (*make)(const TargetSetup&);
};

}  // namespace farblk
