// What the daemon offers.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "block/disk_meter.h"
#include "daemon/volume/volume.h"

namespace farblk {

// Does not change once it is published.
struct Export {
  std::string name;
  bool read_only = false;
  bool shared = false;
  std::shared_ptr<Volume> volume;
  std::shared_ptr<DiskMeter> meter = std::make_shared<DiskMeter>();

  // The volume's view, counted for this export.
  std::unique_ptr<Disk> open(EventLoop& loop) const {
    return std::make_unique<MeteredDisk>(loop, volume->open(loop), meter);
  }
};

// The exports as a peer may see them. Any thread; find() may block, so it is kept off the workers.
class ExportCatalog {
 public:
  // Null if there is none, or the peer is not allowed: the two must look the same. Throws if it
  // is there for the peer, but cannot be opened just now.
  virtual std::shared_ptr<const Export> find(const std::string& name, const Peer& peer,
                                             const std::string& session_name) = 0;
  virtual std::vector<std::shared_ptr<const Export>> list(const Peer& peer) = 0;
  // Whether the export is still offered, and to this peer.
  virtual bool allows(const Export& offer, const Peer& peer) = 0;

 protected:
  ~ExportCatalog() = default;
};

}  // namespace farblk
