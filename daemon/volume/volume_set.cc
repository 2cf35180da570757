#include "daemon/volume/volume_set.h"

#include "core/log_audience.h"

namespace farblk {
namespace {

// Each volume uses at most one at a time, so this many would have to hang before others wait.
constexpr std::size_t kMostVolumeHelpers = 1024;
// Each closing takes a thread, so only so many begin together. One that takes long stops counting,
// or disks that hang would keep the others from being flushed.
constexpr std::size_t kClosingsAtOnce = 64;
constexpr std::chrono::milliseconds kLongClosing{250};
constexpr std::chrono::milliseconds kUnusedCheckWhileStopping{10};

}  // namespace

VolumeSet::VolumeSet(EventLoop& control, std::shared_ptr<StateFiles> files, VolumeOptions options)
    : commons_{control, std::move(files), std::move(options),
               std::make_shared<Helpers>(kMostVolumeHelpers)},
      look_for_unused_(control, [this] { look_for_unused(); }) {}

const Volume* VolumeSet::find(const Source& source) const {
  const auto found = lives_.find(source.key());
  return found == lives_.end() ? nullptr : found->second->volume().get();
}

void VolumeSet::open(const std::shared_ptr<Source>& source, const VolumeRequest& request,
                     const VolumeLife::Opened& done) {
  std::shared_ptr<VolumeLife>& life = lives_[source->key()];
  if (life)
    return life->share(request, done, log::carry([=, this] { open(source, request, done); }));
  life = std::make_shared<VolumeLife>(commons_, source, request, done,
                                      [this](VolumeLife& gone) { forget(gone.key()); });
}

void VolumeSet::replace_storage(const Volume& volume, const Source& source,
                                const NextStorage& arrival, const Done& done) {
  VolumeLife& life = life_of(volume);
  const std::string old_key = life.key();
  lives_.emplace(source.key(), lives_.at(old_key));
  life.replace_storage(source.key(), arrival,
                       [this, old_key, key = source.key(), done](const Error* error) {
                         lives_.erase(error == nullptr ? old_key : key);
                         done(error);
                       });
}

bool VolumeSet::refresh_sizes() {
  bool has_changed = false;
  for (const auto& [key, life] : lives_) has_changed |= life->refresh_size();
  return has_changed;
}

void VolumeSet::report_new_problems() {
  const std::vector<LoopDevice> loops = loop_devices();
  for (const auto& [key, life] : lives_) life->report_new_problem(loops);
}

void VolumeSet::close_all(std::function<void(bool)> done) {
  all_closed_ = std::move(done);
  commons_.is_all_safe = true;
  commons_.watch.stop();
  for (const auto& [key, life] : lives_) life->stop();
  close_unused();
}

void VolumeSet::look_for_unused() {
  if (all_closed_ && lives_.empty()) return std::exchange(all_closed_, {})(commons_.is_all_safe);
  if (all_closed_) look_for_unused_.start(kUnusedCheckWhileStopping);
  to_close_.clear();
  for (const auto& [key, life] : lives_) {
    if (life->is_unused()) to_close_.push_back(key);
  }
  start_closing_some();
}

void VolumeSet::start_closing_some() {
  if (commons_.control.now() - recent_since_ > kLongClosing) {
    recent_since_ = commons_.control.now();
    recent_closings_ = 0;
  }
  for (; !to_close_.empty() && recent_closings_ < kClosingsAtOnce; to_close_.pop_front()) {
    const auto found = lives_.find(to_close_.front());
    if (found == lives_.end() || !found->second->is_unused()) continue;
    ++recent_closings_;
    found->second->close();
  }
}

void VolumeSet::forget(const std::string& key) {
  const auto gone = std::move(lives_.extract(key).mapped());
  gone->retry_waiting_opens();
  if (recent_closings_ != 0) --recent_closings_;
  start_closing_some();
}

}  // namespace farblk
