#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "storage/local/disk_id.h"
#include "storage/local/file_mapping.h"
#include "storage/local/pinned_file.h"
#include "storage/local/slow_lane.h"
#include "storage/managed_storage.h"

namespace farblk {

struct LoopLanes;

// A regular file or a block device. It outlives its views, which need a SystemLoop.
class LocalStorage final : public ManagedStorage {
 public:
  // Throws if it cannot be served as asked.
  LocalStorage(PinnedFile target, const StorageOptions& options);

  const std::string& id() const override { return ids_.current; }
  const std::string& own_id() const override { return ids_.derived; }
  bool has_lasting_id() const override { return ids_.is_lasting; }
  std::vector<std::string> former_ids() const override { return ids_.former; }
  std::string cache_id() const override { return cache_id_; }
  Geometry geometry() const override;
  std::unique_ptr<Disk> open(EventLoop& loop) override;

  void refresh_size() override;
  bool has_unsettled_growth() const override { return seen_size_ > settled_size_; }
  void settle() override;
  void grow(std::uint64_t size, bool stays_thick) override;
  void make_writable() override;
  std::optional<ImageFile> image_file() const override;
  std::string snapshot_target(const std::string& name) const override;
  std::vector<FoundSnapshot> find_snapshots() const override;
  void label_snapshot(const std::string& name, const std::string& label) const override;
  std::vector<ByteRange> differences_from(const ManagedStorage& other,
                                          ByteRange within) const override;
  void roll_back_to(const ManagedStorage& snapshot) override;
  void refuse_if_used_otherwise() const override;
  Removal prepare_removal() const override;
  bool looks_empty() const override;
  bool may_replace(const std::string& earlier_id, const std::string& target) const override;
  std::uint32_t unshared_block_size() const override { return unshared_block_size_; }
  std::optional<Space> measure_space() const override;
  std::string peek(std::uint64_t offset, std::size_t length) const override;
  WriteStamp write_stamp() const override;
  std::string prompt_write_stamp() const override;
  std::string problem(const std::vector<LoopDevice>& loops) const override;
  void accept_size() override { size_.accept_shrink(); }

  // For the views.
  int file() const { return file_; }
  DiskSize& size() { return size_; }
  const BlockingFile& blocking_file() const { return blocking_file_; }
  SlowLane& slow_lane() { return slow_lane_; }
  FileMapper& mapper() { return mapper_; }
  bool is_direct() const { return direct_; }
  bool is_in_memory() const { return in_memory_; }
  bool can_read_without_waiting() const { return can_read_without_waiting_; }

 private:
  Fd open_file(bool read_only, Duration patience) const;
  void check_size(std::uint64_t size) const;
  std::string how_it_has_vanished() const;

  PinnedFile target_;
  std::string first_path_;  // Without links, to notice when it is moved or deleted.
  bool is_dry_run_;
  bool in_memory_;
  bool direct_;
  int file_;  // The target owns it.
  DiskIds ids_;
  std::string cache_id_;
  Geometry fixed_geometry_;  // The next two override it.
  DiskSize size_;
  std::atomic<bool> read_only_;
  std::uint32_t unshared_block_size_;
  std::atomic<std::uint64_t> seen_size_ = 0, settled_size_;
  bool can_read_without_waiting_;
  BlockingFile blocking_file_;
  SlowLane slow_lane_;
  FileMapper mapper_{target_};
  std::mutex lanes_mutex_;
  std::map<const EventLoop*, std::weak_ptr<LoopLanes>> lanes_;
};

std::shared_ptr<Source> local_source(PinnedFile target);
std::shared_ptr<Source> find_local(const std::string& path);

}  // namespace farblk
