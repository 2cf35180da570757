// Keeps the clients of deposed gateways out for good: one that thaws would land its old writes.
//
// Ceph's own tools and librbd make entries for an hour. Ceph keeps an entry's first expiry, and
// reports success for a later one. So ours must come first, or else take the short one's place.
#pragma once

#include <atomic>
#include <chrono>

#include "core/loop/helpers.h"
#include "storage/rbd/shared_object.h"

namespace farblk::rbd {

// When it returns, the client is on the blocklist, and in the record as deposed. Call it only
// while no gateway writes: the client is let in for the moment in which a short entry is replaced.
// If we may not remove that entry, it stays for the BlocklistKeeper.
void depose(const SharedObject& shared, const std::string& address);

// Looks after the entries of an image's former gateways, on a thread of its own: the monitors may
// take their time, and beats must not wait for them.
class BlocklistKeeper {
 public:
  // One thread at a time, with each reading of the record. It does not block.
  void consider(const SharedObject& shared, Values record);
  bool has_short_entry() const { return findings_->has_short_entry; }  // Any thread.

 private:
  using Clock = std::chrono::steady_clock;
  struct Findings {
    std::atomic<bool> is_busy = false, has_short_entry = false;
  };

  std::string signs_of_life_, deposed_;
  Clock::time_point heard_at_, checked_at_;
  std::shared_ptr<Findings> findings_ = std::make_shared<Findings>();
  Helpers thread_{1};
};

}  // namespace farblk::rbd
