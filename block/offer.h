// What a front-end is given to serve.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "block/gate.h"
#include "core/keepsake.h"

namespace farblk {

// An export as one peer may use it. Looking at an offer disturbs nobody; only open() does.
struct Offer {
  std::string name;   // Its own name, also when it was asked for as the default export.
  Geometry geometry;  // `read_only` here is enforced, whatever the disk says.
  // The gate of the volume: equal for all offers whose writes must be kept in order together.
  const Gate* gate = nullptr;
  // Called once per connection, on the loop that will serve it. The view is dropped on that loop
  // too, once it is idle. It may throw.
  std::function<std::shared_ptr<GatedDisk>(EventLoop&)> open;
  // For a restart, on the front-end's own loop: makes the peer's hold outlast this process. It
  // gives nothing if that hold has ended.
  std::function<std::optional<Keepsake>()> keep;
  // A successor waits for the writes that we leave unfinished, so it can safely repeat them.
  bool can_be_fenced = false;
  // For a snapshot: the others with which it can be compared, and the choice among them, which
  // comes before open(). See Extent::unchanged.
  std::vector<std::string> baselines;
  std::function<void(std::span<const std::string>)> compare_with;

  // For a mapping's front-end: whether a request would get to the server now.
  std::function<bool()> is_reachable;
  // And the loops of the mapping's further queues, over which to spread the work beside its own.
  std::vector<EventLoop*> further_loops;
};

// The offers of a front-end whose users choose a disk by name. Called on the front-end's own loop.
class Catalog {
 public:
  // Gets nothing if there is no such export or the peer is not allowed: the two must look the same.
  using Found = std::function<void(std::optional<Offer>)>;

  virtual std::vector<std::string> list(const Peer& peer) = 0;
  // The empty name asks for the default export. `found` runs inside this call, or later if a disk
  // has to be opened first. If it throws instead, the peer is shown the message.
  virtual void find(const std::string& name, const Peer& peer, Found found) = 0;

 protected:
  ~Catalog() = default;
};

}  // namespace farblk
