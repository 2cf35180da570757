// One Volume per file, device or upstream, whatever it is exported as and for as long as anyone
// uses it. Control thread only.
#pragma once

#include <functional>
#include <map>

#include "daemon/export.h"
#include "daemon/export_spec.h"
#include "storage/local/target.h"
#include "storage/managed_storage.h"

namespace farblk {

struct VolumeOptions {
  Duration claim_grace{};
  Duration upstream_outage_limit{};
  std::vector<EventLoop*> workers;  // Upstreams are spread over these. Not empty.
  bool is_rehearsal = false;        // See StorageOptions. The volumes are then not for I/O.
};

class VolumeSet {
 public:
  VolumeSet(EventLoop& control, StateStore& store, VolumeOptions options);
  ~VolumeSet();

  // Both throw. `patience` is for the lock of a killed predecessor.
  std::shared_ptr<Volume> open(const ExportSpec& spec, Duration patience);
  std::shared_ptr<Volume> open(Target target, const ExportSpec& spec, Duration patience);
  Volume* find(const Target& target) const;

  static ManagedStorage& storage_of(Volume& volume) {
    return static_cast<ManagedStorage&>(volume.storage());
  }

  // Returns whether any size differs from that at the last call.
  bool refresh_sizes();
  void report_new_problems();  // In the log.
  // Starts to flush and close the volumes that nobody refers to any more.
  void close_unused();
  // For when nothing writes any more. `done` learns whether every flush succeeded.
  void flush_all(std::function<void(bool)> done);

 private:
  struct Member;
  using MakeStorage = std::function<std::shared_ptr<ManagedStorage>(const StorageOptions&)>;

  std::shared_ptr<Volume> share(const std::string& key, const ExportSpec& spec, Duration patience,
                                const MakeStorage& make);
  static void check_agreement(const Member& member, const ExportSpec& spec);
  void require_unique_id(const Storage& storage, const ExportSpec& spec) const;
  void start_flush(Member& member);
  void on_flushed(Member& member);
  void settle();

  EventLoop& control_;
  StateStore& store_;
  VolumeOptions options_;
  std::size_t upstreams_opened_ = 0;
  std::map<std::string, std::unique_ptr<Member>> members_;
  std::function<void(bool)> all_flushed_;
  Task settle_;
};

}  // namespace farblk
