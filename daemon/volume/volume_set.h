// The daemon's volumes: one for each disk, for as long as anyone uses it. Control thread only.
#pragma once

#include <deque>

#include "daemon/volume/volume_life.h"

namespace farblk {

class VolumeSet {
 public:
  VolumeSet(EventLoop& control, std::shared_ptr<StateFiles> files, VolumeOptions options);

  // The error is a Contradiction if the request does not go with that of an open volume.
  void open(const std::shared_ptr<Source>& source, const VolumeRequest& request,
            const VolumeLife::Opened& done);
  const Volume* find(const Source& source) const;  // Null if it is not open.
  // It holds until the volume has been closed, and its disk let go.
  Lifeline::Watch watch(const Volume& volume) const { return life_of(volume).watch(); }

  // Without a size, it only makes durable what another program has done. Throws if the volume is
  // still busy with an earlier change.
  void grow(const Volume& volume, std::optional<std::uint64_t> size, bool stays_thick, Done done) {
    life_of(volume).grow(size, stays_thick, std::move(done));
  }
  // See Volume. The arrival is `source`, opened, which must not be in use.
  void replace_storage(const Volume& volume, const Source& source, const NextStorage& arrival,
                       const Done& done);
  bool is_in_use(const Source& source) const { return lives_.contains(source.key()); }
  const std::shared_ptr<StateFiles>& files() const { return commons_.files; }

  bool refresh_sizes();        // Returns whether any differs from that at the last call.
  void report_new_problems();  // In the log.

  // Starts to flush and close the volumes that nobody refers to any more.
  void close_unused() { look_for_unused_.start({}); }
  // Closes each volume as soon as it is unused, and drops the opens that are under way without an
  // answer. `done` runs after the last one, and learns whether all their data is safe.
  void close_all(std::function<void(bool)> done);

 private:
  VolumeLife& life_of(const Volume& volume) const { return *commons_.by_id.at(volume.id()); }
  void look_for_unused();
  void start_closing_some();
  void forget(const std::string& key);

  VolumeCommons commons_;
  // By the key of the source. While its storage is being replaced, a volume is here twice.
  std::map<std::string, std::shared_ptr<VolumeLife>> lives_;
  std::deque<std::string> to_close_;
  std::size_t recent_closings_ = 0;
  TimePoint recent_since_;
  std::function<void(bool)> all_closed_;
  Timer look_for_unused_;
};

}  // namespace farblk
