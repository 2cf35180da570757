// What the daemon offers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "block/filters/disk_meter.h"
#include "block/filters/throttle.h"
#include "daemon/volume/volume.h"

namespace farblk {

// Does not change once it is published.
struct Export {
  std::string name;
  bool read_only = false;
  bool shared = false;
  bool sync = false;
  std::shared_ptr<Volume> volume;
  // These four pass on to an export that takes this one's place under its name.
  std::shared_ptr<DiskMeter> meter = std::make_shared<DiskMeter>();
  std::shared_ptr<Throttle> throttle = std::make_shared<Throttle>();
  std::shared_ptr<std::atomic<bool>> no_trim = std::make_shared<std::atomic<bool>>();
  std::shared_ptr<std::atomic<bool>> waits_for_room = std::make_shared<std::atomic<bool>>(true);
  Duration slow_request{};  // Zero if none is to be logged.
  Duration outage_limit{};  // How long a write waits for room.

  // A view of the volume for one user, behind its gate, and limited and counted for this export.
  // A user that waits for room by itself gets kNoRoom.
  std::unique_ptr<GatedDisk> open(EventLoop& loop, bool user_waits_for_room = false) const;
};

// The exports as a peer may see them. find() belongs on the control loop; the rest on any thread.
class ExportCatalog {
 public:
  // Gets null if there is no such export, or the peer is not allowed: the two must look the same.
  // With an error, the export may be there for the peer, but cannot be opened just now.
  using Found = std::function<void(std::shared_ptr<const Export>, const Error*)>;

  // `found` runs inside this call, or later if a disk has to be opened first.
  virtual void find(const std::string& name, const Peer& peer, const std::string& session_name,
                    Found found) = 0;
  virtual std::vector<std::shared_ptr<const Export>> list(const Peer& peer) = 0;
  // Whether the export is still offered, and to this peer.
  virtual bool allows(const Export& offer, const Peer& peer) = 0;

 protected:
  ~ExportCatalog() = default;
};

}  // namespace farblk
