// The queues of one mapping, each in a session of its own. The first opens the export and holds the
// claim. The others join it, are closed with it, and must be idle before the claim can pass on.
#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "daemon/targets/rnbd/opened_export.h"
#include "protocol/block_extensions.h"

namespace farblk {

class BlockSession;

// Any thread. I/O does not come here.
class QueueGroup {
 public:
  using Close = std::function<void()>;  // Any thread. It only asks a session to close its device.
  struct Place {
    OpenedExport opened;
    OpenReply reply;
  };

  QueueGroup(Place place, Close close_first)
      : place_(std::move(place)), close_first_(std::move(close_first)) {}

  // Empty once the group has ended. Otherwise leave() must follow when the member is idle.
  std::optional<Place> join(const BlockSession& member, Close close);
  void leave(const BlockSession& member);
  void close_first() const { close_first_(); }

  void end();  // Closes the members, and takes no more.
  // After end(). `work` may run inside this call, or on the thread of the last member.
  void when_empty(std::function<void()> work);

 private:
  std::mutex mutex_;
  std::optional<Place> place_;
  const Close close_first_;
  std::vector<std::pair<const BlockSession*, Close>> members_;
  std::function<void()> when_empty_;
};

// Finds groups by their names, which are secrets of their mappings. Any thread.
class QueueGroups {
 public:
  std::shared_ptr<QueueGroup> add(QueueGroup::Place place, QueueGroup::Close close_first);
  std::shared_ptr<QueueGroup> find(const Uuid& name);  // Or null.

 private:
  std::mutex mutex_;
  std::map<Uuid, std::weak_ptr<QueueGroup>> groups_;
};

}  // namespace farblk
