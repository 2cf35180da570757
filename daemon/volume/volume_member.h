// What a VolumeSet knows about one of its volumes.
#pragma once

#include "daemon/volume/volume_set.h"

namespace farblk {

// Derives from Io so that the last flush can find its volume again.
struct VolumeSet::Member : Io, std::enable_shared_from_this<Member> {
  enum class Stage : std::uint8_t {
    opening,  // Or being made writable. Other opens wait.
    in_use,
    flushing,          // And then storing that it is clean.
    flushing_in_vain,  // Someone has opened it since that began.
    closing,           // Opens wait until the storage has let go of its locks.
  };

  explicit Member(VolumeSet& owner)
      : set(owner),
        disk_calls(owner.control_, owner.helpers_),
        growth_calls(owner.control_, owner.helpers_),
        last_calls(owner.control_, owner.helpers_),
        state_calls(owner.control_, owner.files_->helpers()) {}

  // Only the control thread hands out new references, so the answer cannot go stale.
  bool is_unused() const { return volume.use_count() == 1; }
  void retry_waiting_opens() {
    for (const auto& retry : std::exchange(waiting_opens, {})) retry();
  }

  VolumeSet& set;
  std::string key;
  std::string id;  // Once it is ours.
  ExportSpec opened_as;
  DiskPast past;
  Stage stage = Stage::opening;
  std::vector<std::function<void()>> waiting_opens;
  std::uint64_t known_size = 0;
  std::string known_problem;
  std::shared_ptr<ManagedStorage> storage;
  std::shared_ptr<Volume> volume;
  std::unique_ptr<Disk> view;  // For the last flush.
  Offloader disk_calls, growth_calls;
  Offloader last_calls;  // Unlike the others, these go on when the daemon stops.
  Offloader state_calls;
};

}  // namespace farblk
