#include "daemon/targets/rnbd/queue_group.h"

namespace farblk {

std::optional<QueueGroup::Place> QueueGroup::join(const BlockSession& member, Close close) {
  const std::lock_guard lock(mutex_);
  if (!place_) return std::nullopt;
  members_.emplace_back(&member, std::move(close));
  return place_;
}

void QueueGroup::leave(const BlockSession& member) {
  std::unique_lock lock(mutex_);
  std::erase_if(members_, [&](const auto& entry) { return entry.first == &member; });
  if (!members_.empty() || !when_empty_) return;
  const auto work = std::exchange(when_empty_, {});
  lock.unlock();
  work();
}

void QueueGroup::end() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(place_, std::nullopt)) return;
  for (const auto& [member, close] : members_) close();
}

void QueueGroup::when_empty(std::function<void()> work) {
  std::unique_lock lock(mutex_);
  if (!members_.empty()) {
    when_empty_ = std::move(work);
    return;
  }
  lock.unlock();
  work();
}

std::shared_ptr<QueueGroup> QueueGroups::add(QueueGroup::Place place,
                                             QueueGroup::Close close_first) {
  const Uuid name = place.reply.group;
  auto group = std::make_shared<QueueGroup>(std::move(place), std::move(close_first));
  const std::lock_guard lock(mutex_);
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
  groups_[name] = group;
  return group;
}

std::shared_ptr<QueueGroup> QueueGroups::find(const Uuid& name) {
  const std::lock_guard lock(mutex_);
  const auto found = groups_.find(name);
  return found != groups_.end() ? found->second.lock() : nullptr;
}

}  // namespace farblk
