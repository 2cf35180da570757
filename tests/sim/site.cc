#include "tests/sim/site.h"

namespace farblk::sim {

class Site::Found final : public Source {
 public:
  Found(Site& site, std::string target) : site_(site), target_(std::move(target)) {}

  std::string key() const override { return target_; }
  std::string location() const override { return target_; }

  std::shared_ptr<ManagedStorage> open(const StorageOptions& options) const override {
    const auto place = site_.disks_.find(target_);
    if (place == site_.disks_.end()) throw Error(ENOENT, "cannot open " + target_);
    const auto storage = place->second.open();
    storage->target = target_;
    storage->is_read_only = options.read_only;
    storage->list_snapshots = [&site = site_, target = target_] {
      return site.hides_snapshots ? std::vector<FoundSnapshot>() : site.snapshots_of(target);
    };
    storage->roll_back = site_.on_rollback;
    return storage;
  }

 private:
  Site& site_;
  std::string target_;
};

class Site::NewSnapshot final : public NewDisk {
 public:
  NewSnapshot(Site& site, DiskRecipe recipe)
      : site_(site),
        target_(std::move(recipe.target)),
        label_(std::move(recipe.snapshot_label)),
        id_(std::to_string(++site.disks_made_)) {}

  void begin() override {
    if (site_.disks_.contains(target_)) throw Error(EEXIST, "cannot create " + target_);
  }
  void copy_origin() override {
    if (site_.on_copy) site_.on_copy();
  }
  std::string finish() override { return id_; }
  void publish() override {
    const Open open = [&site = site_, id = "snapshot " + id_] {
      return make_storage(site.world_, site.snapshot_hardware_, site.snapshot_medium_, id);
    };
    site_.disks_[target_] = {open, id_, label_};
  }
  void discard() override { site_.remove(target_, id_, ""); }
  std::optional<Duration> own_pause() const override {
    return site_.skips_standstills ? std::optional(Duration()) : std::nullopt;
  }

 private:
  Site& site_;
  std::string target_, label_, id_;
};

std::vector<FoundSnapshot> Site::snapshots_of(const std::string& target) const {
  std::vector<FoundSnapshot> found;
  for (const auto& [other, place] : disks_) {
    if (other.starts_with(target + "@"))
      found.push_back({other.substr(target.size() + 1), place.made_id, place.label, 0, true});
  }
  return found;
}

std::shared_ptr<Source> Site::find(const std::string& target) {
  return std::make_shared<Found>(*this, target);
}

std::shared_ptr<NewDisk> Site::prepare(DiskRecipe recipe) {
  return std::make_shared<NewSnapshot>(*this, std::move(recipe));
}

bool Site::exists(const std::string& target, const std::string& made_id) {
  const auto place = disks_.find(target);
  return place != disks_.end() && place->second.made_id == made_id;
}

void Site::remove(const std::string& target, const std::string& made_id,
                  const std::string& /*disk_id*/) {
  if (exists(target, made_id)) disks_.erase(target);
}

}  // namespace farblk::sim
