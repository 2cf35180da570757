// Opens and closes volumes: one per disk, whatever it is exported as, for as long as anyone uses
// it. Control thread only. A disk that hangs holds up only the calls that concern it.
#pragma once

#include <deque>
#include <functional>
#include <map>

#include "daemon/exports/export_spec.h"
#include "daemon/volume/disk_survey.h"
#include "daemon/volume/volume_watch.h"
#include "storage/managed_storage.h"

namespace farblk {

struct VolumeOptions {
  Duration claim_grace{};
  Duration upstream_outage_limit{};
  std::vector<EventLoop*> workers;   // Storages that need a loop are spread over these. Not empty.
  bool is_dry_run = false;           // See StorageOptions. The volumes are then not for I/O.
  std::function<void()> on_cut_off;  // A Gateway can no longer reach its disk.
  std::function<void()> on_growth;   // refresh_sizes() has news.
};

class VolumeSet {
 public:
  // Gets the volume, or null and the reason. It may run inside the call.
  using Opened = std::function<void(std::shared_ptr<Volume>, const Error*)>;

  VolumeSet(EventLoop& control, std::shared_ptr<StateFiles> files, VolumeOptions options);
  ~VolumeSet();

  // The error is EEXIST if the spec contradicts that of an open volume. `patience` is for the lock
  // that a killed daemon may have left behind.
  void open(const std::shared_ptr<Source>& source, const ExportSpec& spec, const DiskPast& past,
            Duration patience, const Opened& done);
  const Volume* find(const Source& source) const;  // Null if it is not open.
  // Expires when the volume has been closed, and its disk let go.
  std::weak_ptr<const void> presence_of(Volume& volume) const;
  // For work on a helper thread, which may outlast the volume.
  std::shared_ptr<const ManagedStorage> shared_storage_of(Volume& volume) const;
  // Without a size, it only makes durable what another program has done. Throws if the volume is
  // still busy with an earlier change.
  void grow(const std::shared_ptr<Volume>& volume, std::optional<std::uint64_t> size, Done done);

  static ManagedStorage& storage_of(Volume& volume) {
    return static_cast<ManagedStorage&>(volume.storage());
  }

  static std::string problem_of(Volume& volume, const std::vector<LoopDevice>& loops);

  // Returns whether any size differs from that at the last call.
  bool refresh_sizes();
  void report_new_problems();  // In the log.
  // Starts to flush and close the volumes that nobody refers to any more.
  void close_unused() { look_for_unused_.start({}); }
  // Closes each volume as soon as it is unused, and drops the opens that are under way without an
  // answer. `done` runs after the last one, and learns whether all their data is safe.
  void close_all(std::function<void(bool)> done);

 private:
  struct Member;

  void share(Member& member, const ExportSpec& spec, const Opened& done);
  void open_storage(Member& member, const std::shared_ptr<Source>& source, Duration patience,
                    const Opened& done);
  void load_state(Member& member, const Opened& done);
  void survey(Member& member, const VolumeRecords& records, const Opened& done);
  void make_volume(Member& member, const VolumeRecords& records, const DiskSurvey& survey);
  void settle_growth(Member& member);
  void finish_opening(Member& member, const Opened& done, const Error* error);
  void claim_id(Member& member);

  void look_for_unused();
  void start_closing_some();
  void flush(Member& member);
  void note_fingerprint(Member& member);
  void store_claims(Member& member);
  void finish_flushing(Member& member);
  void release_storage(Member& member);
  void forget(Member& member);

  EventLoop& control_;
  std::shared_ptr<StateFiles> files_;
  VolumeOptions options_;
  std::shared_ptr<Helpers> helpers_;
  VolumeWatch watch_;
  std::size_t storages_started_ = 0;
  std::map<std::string, std::shared_ptr<Member>> members_;  // By the key of the source.
  std::map<std::string, Member*> members_by_id_;

  std::deque<std::weak_ptr<Member>> to_close_;
  std::size_t recent_closings_ = 0;
  TimePoint recent_since_;
  bool all_safe_ = true;
  std::function<void(bool)> all_closed_;
  Timer look_for_unused_;
};

}  // namespace farblk
