#pragma once

#include "block/disk_users.h"
#include "storage/storage.h"

namespace farblk {

struct StorageOptions {
  bool read_only = false;
  bool direct = false;
  std::string id;                                // Empty: derived from the target.
  Duration patience = std::chrono::seconds(30);  // For a lock that a killed writer left behind.
  std::uint32_t sector_size = 0;  // What clients will be told, if not the storage's own.
  bool is_rehearsal = false;      // Only to find out whether it could be served: it takes no lock.
};

// What the operator can do to storage while it is in use. All calls belong on the control thread.
class ManagedStorage : public Storage {
 public:
  // Follows a change of size that was made behind our back.
  virtual void refresh_size() = 0;
  // These two throw if the target cannot do it.
  virtual void grow(std::uint64_t size) = 0;
  virtual void make_writable() = 0;

  // What the operator must know although I/O goes on, and what to do. Empty if all is well.
  virtual std::string problem(const std::vector<LoopDevice>& /*loops*/) const { return {}; }
  virtual void accept_size() {}  // A shrink is no longer a problem.

  // Why all I/O fails until clear_fault(). Empty if it does not.
  virtual std::string fault() const { return {}; }
  virtual void clear_fault() {}
};

}  // namespace farblk
