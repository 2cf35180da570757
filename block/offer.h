// What the NBD server asks of its owner.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk::nbd {

// An export as one peer may use it. Looking at one must disturb nobody.
struct Offer {
  std::string name;   // Its own name, also when it was asked for as the default export.
  Geometry geometry;  // `read_only` here is enforced, whatever the disk says.
  // Equal for all exports of the same storage, whose writes must be kept in order together.
  const void* storage = nullptr;
  // Called once per connection, on the loop that will serve it, where the disk is also dropped
  // once that connection is idle. Connections of one loop may share a disk. It may throw.
  std::function<std::shared_ptr<Disk>(EventLoop&)> open;
  // Whether this peer may still use the export. Asked by Server::recheck(); empty means yes.
  std::function<bool()> is_allowed;
};

// Called on the server's own loop, never on a worker.
class Catalog {
 public:
  virtual std::vector<std::string> list(const Peer& peer) = 0;
  // The empty name asks for the default export. Nothing if there is no such export or the peer is
  // not allowed: the two must look the same. If it throws, the client is shown the message.
  virtual std::optional<Offer> find(const std::string& name, const Peer& peer) = 0;

 protected:
  ~Catalog() = default;
};

}  // namespace farblk::nbd
