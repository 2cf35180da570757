#pragma once

#include <map>

#include "vhost/queue.h"

namespace farblk::vhost {

// The rings of a guest that one loop runs. It maps the guest's memory for itself, so that it shares
// nothing with other loops. It belongs to that loop.
class RingGroup {
 public:
  // `events` are those of all its queues. It has stopped before `events.failed` is called.
  RingGroup(SystemLoop& own_loop, std::shared_ptr<GatedDisk> view, DiskDescription description,
            const std::string& mapping_name, Queue::Events events);

  // The only call for the session's thread. It waits until `work` has run on this loop. If that
  // throws, so does this, and the group has stopped: its rings may be half changed.
  void run(const std::function<void()>& work);

  Queue& queue_at(std::uint32_t index);  // Throws once it has stopped.
  void locate_rings();                   // After a change of the memory. Throws.
  bool drain();                          // See Queue.
  // Lets go of the rings and the memory at once. `closed` runs from the loop when the disk has none
  // of its requests left, unless this is called again before.
  void stop(std::function<void()> closed);

  SystemLoop& loop;
  DiskDescription disk;
  GuestMemory memory;
  InflightArea inflight;
  BlockRequests requests;

 private:
  Queue::Events events_;
  bool has_stopped_ = false;
  std::map<std::uint32_t, std::shared_ptr<Queue>> queues_;
};

}  // namespace farblk::vhost
