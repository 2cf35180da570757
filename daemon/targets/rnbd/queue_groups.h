// The queues of one mapping have a session each. The first attaches the export, and the others join
// that attachment by the name of its group, which is a secret of the mapping.
#pragma once

#include <map>
#include <mutex>

#include "daemon/exports/attachment.h"
#include "protocol/block_access.h"

namespace farblk {

// An export as a session has asked for it.
struct OpenedExport {
  std::shared_ptr<Attachment> attachment;
  std::string requested_name;
  AccessMode mode = AccessMode::read_only;
};

// Any thread. I/O does not come here.
class QueueGroups {
 public:
  void add(const Uuid& name, OpenedExport opened) {
    const std::lock_guard lock(mutex_);
    groups_[name] = std::move(opened);
  }

  void remove(const Uuid& name) {
    const std::lock_guard lock(mutex_);
    groups_.erase(name);
  }

  std::optional<OpenedExport> find(const Uuid& name) const {
    const std::lock_guard lock(mutex_);
    const auto found = groups_.find(name);
    return found != groups_.end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  mutable std::mutex mutex_;
  std::map<Uuid, OpenedExport> groups_;
};

}  // namespace farblk
