// What outlives a daemon: its state files, and its disks by their targets.
#pragma once

#include "storage/storages.h"
#include "tests/sim/medium.h"

namespace farblk::sim {

class Site final : public Storages {
 public:
  using Open = std::function<std::shared_ptr<SimStorage>()>;

  explicit Site(World& world) : world_(world) {}
  virtual ~Site() = default;

  void put(const std::string& target, Open open) { disks_[target] = {std::move(open)}; }
  std::vector<FoundSnapshot> snapshots_of(const std::string& target) const;

  std::shared_ptr<Source> find(const std::string& target) override;
  std::shared_ptr<NewDisk> prepare(DiskRecipe recipe) override;
  bool exists(const std::string& target, const std::string& made_id) override;
  void remove(const std::string& target, const std::string& made_id,
              const std::string& disk_id) override;

  std::shared_ptr<MemoryFiles> volume_files = std::make_shared<MemoryFiles>();
  std::shared_ptr<MemoryFiles> export_files = std::make_shared<MemoryFiles>();
  std::function<void()> on_copy;  // At the moment that a snapshot shows.
  std::function<void()> on_rollback;
  bool skips_standstills = false, hides_snapshots = false;

 private:
  class Found;
  class NewSnapshot;
  struct Place {
    Open open;
    std::string made_id, label;
  };

  World& world_;
  std::map<std::string, Place> disks_;
  std::uint64_t disks_made_ = 0;
  Hardware snapshot_hardware_;
  Medium snapshot_medium_;  // Nobody reads them.
};

}  // namespace farblk::sim
