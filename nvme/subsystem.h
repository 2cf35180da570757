// What the server needs of the disks that it offers. Each is a subsystem with one namespace.
#pragma once

#include "block/filters/disk_meter.h"
#include "block/gate.h"

namespace farblk::nvme {

struct Health {
  DiskStats stats;
  bool has_problem = false;
  bool is_short_of_room = false;
};

// A subsystem's disk, as one controller has it. All but open() is for the server's loop.
class Namespace {
 public:
  struct Description {
    std::string export_name;
    Uuid uuid{};
    bool read_only = false;  // It is enforced, whatever the disk says.
  };

  virtual ~Namespace() = default;
  virtual const Description& description() const = 0;
  // A view for one queue, on that queue's loop. Its `on_withdrawn` is called when the host has lost
  // the disk, or is better off with another server. It may throw.
  virtual std::shared_ptr<GatedDisk> open(EventLoop& loop) = 0;
  virtual Health health() const = 0;
  virtual bool is_writer() const = 0;
  virtual bool is_preferred() const = 0;  // Among the host's paths to the subsystem.
  // Call it once. `done` runs when all views have been dropped, and their writes are flushed.
  virtual void close(bool host_leaves, std::function<void()> done) = 0;
};

struct Refusal {
  enum class Kind : std::uint8_t { not_allowed, not_now, for_good };
  Kind kind{};
  std::string reason;  // For the log.
};

// Called on the server's loop.
class Subsystems {
 public:
  using Verdict = std::function<void(bool)>;
  struct Request {
    std::string nqn;
    Peer peer;
    Uuid host_id{};
    std::string path;  // Both its ends.
    // Says yes once the host has shown that it still uses this controller, and no if it had better
    // send its writes again.
    std::function<void(Verdict)> confirm_path;
  };
  // Gets the namespace, or null and why not. It may run inside the call.
  using Connected = std::function<void(std::shared_ptr<Namespace>, const Refusal&)>;

  virtual std::vector<std::string> discover(const Peer& peer) = 0;  // Their NQNs.
  virtual void connect(const Request& request, Connected connected) = 0;

 protected:
  ~Subsystems() = default;
};

// NVMe has no blocks under 512 bytes.
inline Geometry in_blocks(Geometry geometry) {
  geometry.block_size = std::max<std::uint32_t>(geometry.block_size, 512);
  geometry.size = round_down(geometry.size, geometry.block_size);
  return geometry;
}

}  // namespace farblk::nvme
