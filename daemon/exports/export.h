#pragma once

#include "daemon/exports/export_spec.h"
#include "daemon/volume/volume.h"

namespace farblk {

// A name for a volume that is open, and the terms on which it is used. It does not change once it
// is published.
struct Export {
  std::string name;
  bool read_only = false;
  bool shared = false;
  bool sync = false;
  std::shared_ptr<Volume> volume;
  std::string storage_id;  // The own id of that to which its target leads. Empty if that is stale.
  // These four pass on to an export that takes this one's place under its name.
  std::shared_ptr<DiskMeter> meter = std::make_shared<DiskMeter>();
  std::shared_ptr<Throttle> throttle = std::make_shared<Throttle>();
  std::shared_ptr<std::atomic<bool>> no_trim = std::make_shared<std::atomic<bool>>();
  std::shared_ptr<std::atomic<bool>> waits_for_room = std::make_shared<std::atomic<bool>>(true);
  Duration slow_request{};  // Zero if none is to be logged.
  Duration outage_limit{};  // How long a write waits for room.

  bool is_same_or_successor(const Export& other) const { return meter == other.meter; }
  void apply_live_options(const ExportSpec& spec) const;
  // A view for one user. One that waits for room by itself gets kNoRoom.
  std::unique_ptr<GatedDisk> open(EventLoop& loop, bool user_waits_for_room,
                                  std::vector<Comparison> comparisons = {}) const;
};

}  // namespace farblk
