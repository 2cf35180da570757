#include "client/remote/queue_threads.h"

#include <algorithm>

#include "client/remote/replay_disk.h"
#include "core/log.h"
#include "core/loop/system_loop.h"
#include "core/net/tls_credentials.h"

namespace farblk {

QueueThreads::QueueThreads(FirstQueue& first, Uplink& uplink, ClientOptions options,
                           const std::shared_ptr<const TlsCredentials>& keys,
                           const std::shared_ptr<DiskMeter>& meter)
    : uplink_(uplink), policy_(uplink.session().policy()) {
  for (const PathInfo& path : uplink.session().paths()) paths_.push_back(path.uri);
  if (!paths_.empty()) options.paths = paths_;
  options.policy = policy_;
  const std::string stem = options.session_name;
  const Duration poll_limit = SystemLoop::of(first.loop()).poll_limit();
  for (std::size_t index = 1; index < first.account().queues(); ++index) {
    Queue& queue = *queues_.emplace_back(std::make_unique<Queue>(fmt::format("farblk-q{}", index)));
    queue.session_name = options.session_name = fmt::format("{}-q{}", stem, index);
    SystemLoop& loop = SystemLoop::of(queue.worker.loop());
    run_on(loop, [&] {
      loop.set_poll_limit(poll_limit);
      const PreloadedCredentials preloaded(keys);
      queue.uplink = std::make_unique<Uplink>(loop, options);
      queue.uplink->start_logging();
      auto disk = std::make_unique<FurtherQueue>(queue.uplink->block_client(), first, index);
      queue.disk = disk.get();
      queue.metered_disk = std::make_shared<MeteredDisk>(
          loop, std::make_unique<ReplayDisk>(loop, std::move(disk), first.replay_log()), meter);
    });
  }
  paths_ = options.paths;
  follow_paths();
}

// A queue's requests are in lists that the others' threads use too.
QueueThreads::~QueueThreads() {
  for (const auto& queue : queues_) queue->worker.stop();
}

std::vector<EventLoop*> QueueThreads::loops() const {
  std::vector<EventLoop*> loops;
  loops.reserve(queues_.size());
  for (const auto& queue : queues_) loops.push_back(&queue->worker.loop());
  return loops;
}

std::shared_ptr<Disk> QueueThreads::disk_on(const EventLoop& loop) const {
  for (const auto& queue : queues_) {
    if (&queue->worker.loop() == &loop) return queue->metered_disk;
  }
  return nullptr;
}

std::vector<QueueThreads::Info> QueueThreads::describe() const {
  std::vector<Info> infos;
  infos.reserve(queues_.size());
  for (const auto& queue : queues_)
    infos.push_back(
        {queue->session_name, queue->disk->is_joined(), queue->metered_disk->requests()});
  return infos;
}

void QueueThreads::follow_paths() {
  std::vector<std::string> wanted = uplink_.wanted_paths();
  if (wanted == paths_ && uplink_.session().policy() == policy_) return;
  paths_ = std::move(wanted);
  policy_ = uplink_.session().policy();
  for (const auto& queue : queues_) {
    queue->worker.loop().post(
        [&one = *queue, uris = paths_, policy = policy_] { one.use_paths(uris, policy); });
  }
}

void QueueThreads::Queue::use_paths(const std::vector<std::string>& uris, Policy policy) const {
  uplink->session().set_policy(policy);
  std::vector<std::string> missing = uris;
  for (const PathInfo& path : uplink->session().paths()) {
    const auto found = std::ranges::find(missing, path.uri);
    found != missing.end() ? void(missing.erase(found)) : uplink->remove_path(path.id);
  }
  for (const std::string& uri : missing) {
    try {
      uplink->session().add_path(uri);
    } catch (const Error& error) {
      log::warning("session {}: {}", session_name, error.what());
    }
  }
}

void QueueThreads::catch_up() {
  for (const auto& queue : queues_) run_on(queue->worker.loop(), [] {});
}

void QueueThreads::close_sessions() {
  for (const auto& queue : queues_)
    queue->worker.loop().post([&session = queue->uplink->session()] { session.close(); });
}

}  // namespace farblk
