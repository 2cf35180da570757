#pragma once

#include <optional>

#include "block/disk_users.h"
#include "storage/storage.h"

namespace farblk {

struct StorageOptions {
  bool read_only = false;
  bool direct = false;
  std::string id;                                // Empty: derived from the target.
  Duration patience = std::chrono::seconds(30);  // For a lock that a killed writer left behind.
  std::uint32_t sector_size = 0;  // What clients will be told, if not the storage's own.
  bool is_dry_run = false;        // Only to find out whether it could be served: it takes no lock.
  Duration outage_limit{};        // How long requests wait for a remote disk that is out of reach.
};

// A snapshot as its storage has it, whatever the daemon has on record.
struct FoundSnapshot {
  std::string name;
  std::string made_id;            // See NewDisk::finish().
  std::string label;              // What the daemon has noted on it. Empty if nothing.
  std::uint64_t taken_at_us = 0;  // Unix time.
  bool may_be_ours = false;       // Otherwise it is another program's.
};

// Storage as the daemon looks after it. Unless it says otherwise, a call comes from the control
// thread and must not block. It is made and destroyed on a helper thread.
class ManagedStorage : public Storage {
 public:
  // The first call. `home` is a worker's loop, for storage that needs one of its own.
  virtual void start(EventLoop& /*home*/) {}
  // The last call. The home loop may be gone by the time that the destructor runs.
  virtual void stop() {}

  // Follows a change of size, whether grow() made it or someone else. Growth that a power cut could
  // undo is left out until settle(), since it would leave the clients with a disk that has shrunk.
  virtual void refresh_size() = 0;
  virtual bool has_unsettled_growth() const { return false; }
  virtual void settle() {}  // On a helper thread. Makes its size and times durable, or throws.
  // These two run on a helper thread, and throw if the disk cannot do it.
  // With `stays_thick`, a disk that is allocated in full remains so.
  virtual void grow(std::uint64_t size, bool stays_thick) = 0;
  virtual void make_writable() = 0;

  // Empty unless the disk is a regular file, which alone can be cloned.
  struct ImageFile {
    std::string path;  // Without links.
    int descriptor = -1;
  };
  virtual std::optional<ImageFile> image_file() const { return std::nullopt; }

  // Where its snapshot with that name is or would be. Empty if it can have none.
  virtual std::string snapshot_target(const std::string& /*name*/) const { return {}; }
  // These two run on a helper thread, and throw. An empty label removes the present one.
  virtual std::vector<FoundSnapshot> find_snapshots() const { return {}; }
  virtual void label_snapshot(const std::string& /*name*/, const std::string& /*label*/) const {}

  // The next five run on a helper thread, and throw.
  // For two snapshots: where they may differ, in any order. Both have all of `within`.
  virtual std::vector<ByteRange> differences_from(const ManagedStorage& /*other*/,
                                                  ByteRange within) const {
    return {within};
  }
  // Durably gives it the size and the contents of one of its snapshots. A crash can leave it half
  // done. The caller holds the disk's claim.
  virtual void roll_back_to(const ManagedStorage& /*snapshot*/) {
    throw Error(EOPNOTSUPP, "its storage has no snapshots");
  }
  virtual void refuse_if_used_otherwise() const {}  // By another program, or a loop device.
  // Refuses unless the daemon may delete it. The result is for Storages::remove().
  struct Removal {
    std::string target, made_id;
  };
  virtual Removal prepare_removal() const {
    throw Error(EOPNOTSUPP, "only an image can be deleted", "it is neither a file nor in Ceph",
                "leave out --delete");
  }
  virtual bool looks_empty() const { return false; }  // So that it is fine to overwrite it.

  // Whether a stored export of `target` may go on with this disk, after one with another id. That
  // is so where only an operator can have put the one in the place of the other.
  virtual bool may_replace(const std::string& /*earlier_id*/, const std::string& /*target*/) const {
    return true;
  }
  // The block size that it has for as long as it shares no blocks with a snapshot or a clone.
  virtual std::uint32_t unshared_block_size() const { return geometry().block_size; }

  // The next four run on a helper thread.
  // Empty if the disk has no pool, or that cannot be asked just now.
  virtual std::optional<Space> measure_space() const { return std::nullopt; }
  // Some bytes from a multiple of 4 KiB on. None if it cannot be read without a view. Throws.
  virtual std::string peek(std::uint64_t /*offset*/, std::size_t /*length*/) const { return {}; }
  // The value changes with every write that has been flushed, whoever made it. Two values can be
  // compared only if their scopes are equal. Both are empty if the system has no such thing.
  struct WriteStamp {
    std::string scope, value;
  };
  virtual WriteStamp write_stamp() const { return {}; }
  // The same value, but only if it never changes after a write has been answered.
  virtual std::string prompt_write_stamp() const { return {}; }

  // What the operator must know although I/O goes on, and what to do. Empty if all is well.
  virtual std::string problem(const std::vector<LoopDevice>& /*loops*/) const { return {}; }
  virtual void accept_size() {}  // A shrink is no longer a problem.

  // Why all I/O fails until clear_fault(). Empty if it does not.
  virtual std::string fault() const { return {}; }
  virtual void clear_fault() {}
};

// Reads the range from both, and appends the blocks that differ. It may block, and throws.
void add_unequal_blocks(const ManagedStorage& one, const ManagedStorage& other, ByteRange range,
                        std::vector<ByteRange>& unequal);

// A disk that has been found, but not opened. Each kind of storage provides one.
class Source {
 public:
  virtual ~Source() = default;

  virtual std::string key() const = 0;       // Equal for all names of one disk.
  virtual std::string location() const = 0;  // Its path or address.
  // These two may block, and throw.
  virtual std::shared_ptr<ManagedStorage> open(const StorageOptions& options) const = 0;
  // For a check of the settings: whatever open() leaves untried in a dry run.
  virtual void probe() const {}
};

}  // namespace farblk
