#pragma once

#include <memory>
#include <string>
#include <vector>

#include "block/disk.h"
#include "core/loop/event_loop.h"

namespace farblk {

class Arbiter;

// What a thin disk takes of its pool: the filesystem of an image, or a Ceph pool. In bytes.
struct Space {
  std::string pool;                // Equal for all disks that draw on the same free bytes.
  std::uint64_t allocated = 0;     // What it shares with snapshots or clones counts too.
  std::uint64_t may_yet_take = 0;  // If all of it is written. Exact only while the pool is short.
  std::uint64_t pool_free = 0, pool_size = 0;

  bool is_pool_short() const { return pool_free < pool_size / 10; }
};

// A file, a block device, an NBD upstream or an RBD image, opened once and shared by all threads.
class Storage {
 public:
  virtual ~Storage() = default;

  // Tells this disk from every other one, across reboots. At most kMaxDiskIdSize bytes.
  virtual const std::string& id() const = 0;
  // The same, whatever id the operator has given it.
  virtual const std::string& own_id() const { return id(); }
  virtual bool has_lasting_id() const { return true; }  // Whether own_id() outlasts a reboot.
  // What the disk was called by an earlier release, or before the operator gave it an id.
  virtual std::vector<std::string> former_ids() const { return {}; }
  // Names the cache that holds unflushed writes, and changes whenever they may have been lost.
  virtual std::string cache_id() const = 0;
  virtual bool has_cache() const { return true; }  // Otherwise an answered write is durable.
  virtual Arbiter* arbiter() { return nullptr; }   // For a disk that several daemons may offer.
  // Whether the writes of an earlier daemon have all ended by the time that this one has it open.
  virtual bool can_be_fenced() const { return true; }
  virtual Geometry geometry() const = 0;
  // A view for one loop. It must never block that loop. Its flush is one plain sync that covers
  // every view, and it ignores FUA: the volume's sync queue builds durability on top of that.
  virtual std::unique_ptr<Disk> open(EventLoop& loop) = 0;
};

inline constexpr std::size_t kMaxDiskIdSize = 200;
// `text`, with a checksum in place of what exceeds kMaxDiskIdSize.
std::string fit_disk_id(std::string text);

}  // namespace farblk
