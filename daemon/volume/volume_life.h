// One volume from the opening of its storage to the release of its locks. Control thread only. A
// disk that hangs holds up only the calls that concern it.
#pragma once

#include <map>

#include "daemon/volume/disk_survey.h"
#include "daemon/volume/volume_watch.h"

namespace farblk {

class VolumeLife;

struct VolumeOptions {
  Duration claim_grace{};
  Duration upstream_outage_limit{};
  std::vector<EventLoop*> workers;  // Storages that need a loop are spread over these. Not empty.
  bool is_dry_run = false;          // See StorageOptions. The volumes are then not for I/O.
  std::function<void()> on_out_of_reach;
  std::function<void()> on_growth;  // refresh_size() has news.
};

// What all volumes of a daemon share.
struct VolumeCommons {
  EventLoop& control;
  std::shared_ptr<StateFiles> files;
  VolumeOptions options;
  std::shared_ptr<Helpers> helpers;
  VolumeWatch watch{control, helpers};
  // State files are named after these, so two disks must never share one.
  std::map<std::string, VolumeLife*> by_id;
  std::size_t storages_started = 0;
  bool is_all_safe = true;  // No last flush has failed.
};

// Derives from Io so that the last flush can find its volume again.
class VolumeLife : Io {
 public:
  // Gets the volume, or null and the reason. It may run inside the call.
  using Opened = std::function<void(std::shared_ptr<Volume>, const Error*)>;

  // Begins to open it. `gone` may destroy this object.
  VolumeLife(VolumeCommons& commons, const std::shared_ptr<Source>& source, VolumeRequest request,
             const Opened& opened, std::function<void(VolumeLife&)> gone);
  ~VolumeLife();

  const std::string& key() const { return key_; }                    // That of its source.
  const std::shared_ptr<Volume>& volume() const { return volume_; }  // Null at both ends.
  Lifeline::Watch watch() const { return lifeline_.watch(); }

  // For a further export of the disk. While it opens or closes, `retry` is called afterwards
  // instead.
  void share(const VolumeRequest& request, const Opened& opened, std::function<void()> retry);
  void retry_waiting_opens();

  // See VolumeSet for these two.
  void grow(std::optional<std::uint64_t> size, bool stays_thick, Done finished);
  void replace_storage(const std::string& key, const NextStorage& arrival, const Done& finished);
  bool refresh_size();  // Returns whether it has changed.
  void report_new_problem(const std::vector<LoopDevice>& loops);

  // Only the control thread hands out new references, so the answer cannot go stale.
  bool is_unused() const { return stage_ == Stage::in_use && volume_.use_count() == 1; }
  void close();  // Flushes, records that nothing is unflushed, and lets go.
  void stop();   // For the daemon's end: drops the opens that are under way, without an answer.

 private:
  enum class Stage : std::uint8_t {
    opening,  // Or being made writable.
    in_use,
    flushing,          // And then storing that it is clean.
    flushing_in_vain,  // Someone has opened it since that began.
    closing,           // Until the storage has let go of its locks.
  };

  std::optional<Contradiction> clash_over(const std::string& id) const;
  void load_state(const Opened& opened);
  void survey(const StoredVolume& stored, const Opened& opened);
  void make_volume(const StoredVolume& stored, const DiskSurvey& survey);
  void finish_opening(const Opened& opened, const Error* error);
  void settle_growth();

  void on_flushed();
  void finish_record(const DiskFarewell& farewell);
  void store_claims();
  void finish_flushing();
  void release_storage();

  VolumeCommons& commons_;
  std::string key_;
  std::string id_;         // Once it is ours.
  VolumeRequest request_;  // The first.
  std::function<void(VolumeLife&)> gone_;
  Stage stage_ = Stage::opening;
  bool is_stopping_ = false;
  std::vector<std::function<void()>> waiting_opens_;
  std::uint64_t known_size_ = 0, known_rollbacks_ = 0;
  std::string known_problem_;
  std::shared_ptr<ManagedStorage> storage_;
  std::shared_ptr<Volume> volume_;
  std::shared_ptr<Disk> view_;  // For the last flush.
  Offloader disk_calls_, growth_calls_;
  Offloader last_calls_;  // Unlike the others, these go on when the daemon stops.
  Offloader state_calls_;
  Lifeline lifeline_;
};

}  // namespace farblk
