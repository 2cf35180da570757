// Turns the definition of an export into one that is open. Nobody sees that before it is put into
// the table.
#pragma once

#include "daemon/exports/export_table.h"
#include "daemon/volume/volume_set.h"
#include "storage/storages.h"

namespace farblk {

// How long a change to a running daemon waits for the lock on a disk. An operator is waiting too.
inline constexpr std::chrono::milliseconds kLivePatience{100};

// Control thread only.
class ExportOpener {
 public:
  // Gets the export, or null and the reason.
  using Opened = std::function<void(std::shared_ptr<const Export>, const Error*)>;

  // See Export for the two times.
  ExportOpener(EventLoop& control, Storages& storages, VolumeSet& volumes, ExportTable& table,
               Duration slow_request, Duration outage_limit);

  void open(const ExportDefinition& definition, Duration patience, const Opened& done) {
    find({definition, patience}, done);
  }
  // The same, for a disk that has been found.
  void open(const std::shared_ptr<Source>& source, const ExportDefinition& definition,
            Duration patience, const Opened& done) {
    open(source, {definition, patience}, done);
  }
  void stop() { finders_.cancel(); }

 private:
  struct Attempt {
    ExportDefinition definition;
    Duration patience{};
    // Of the storage that the definition has named, if the disk has left that.
    std::shared_ptr<const StateRecord> forwarded;
    int hops = 0;
  };

  void find(const Attempt& attempt, const Opened& done);
  void open(const std::shared_ptr<Source>& source, const Attempt& attempt, const Opened& done);
  static std::optional<Attempt> follow(Attempt attempt, const Error& error);
  void check_is_no_snapshot(const ExportSpec& spec, const std::string& path) const;
  std::shared_ptr<const Export> make_export(const Attempt& attempt,
                                            std::shared_ptr<Volume> volume) const;

  Storages& storages_;
  VolumeSet& volumes_;
  ExportTable& table_;
  Duration slow_request_, outage_limit_;
  Offloader finders_;
};

// Writable ones first, so that a disk that is also exported read-only is locked before it is read.
std::vector<ExportDefinition> in_opening_order(std::vector<ExportDefinition> definitions);

}  // namespace farblk
