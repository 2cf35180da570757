#include "client/remote/further_queues.h"

#include <algorithm>

#include "core/log.h"
#include "core/loop/worker.h"

namespace farblk {
namespace {

class WorkerThread final : public QueueThread {
 public:
  WorkerThread(const std::string& name, Duration poll_limit) : worker_(name) {
    SystemLoop& own = SystemLoop::of(worker_.loop());
    own.post([&own, poll_limit] { own.set_poll_limit(poll_limit); });
  }
  EventLoop& loop() override { return worker_.loop(); }
  void stop() override { worker_.stop(); }

 private:
  Worker worker_;
};

}  // namespace

FurtherQueues::FurtherQueues(FirstQueue& first, Uplink& uplink, const RemoteOptions& options)
    : uplink_(uplink), policy_(uplink.session().policy()) {
  ClientOptions session = options.session;
  for (const PathInfo& path : uplink.session().paths()) paths_.push_back(path.uri);
  if (!paths_.empty()) session.paths = paths_;
  session.policy = policy_;
  session.tls = uplink.tls();
  // Not after the first queue's session, which other mappings may share.
  const std::string stem = default_session_name(options.name, session.owner);
  for (std::size_t index = 1; index < options.queues; ++index) {
    auto thread = options.start_thread
                      ? options.start_thread()
                      : std::make_unique<WorkerThread>(fmt::format("farblk-q{}", index),
                                                       SystemLoop::of(first.loop()).poll_limit());
    Queue& queue = *queues_.emplace_back(std::make_unique<Queue>());
    queue.thread = std::move(thread);
    queue.session_name = session.session_name = fmt::format("{}-q{}", stem, index);
    run_on(queue.thread->loop(), [&] {
      queue.uplink = std::make_unique<Uplink>(queue.thread->loop(), session);
      queue.uplink->start_logging();
      queue.disk = std::make_shared<FurtherQueue>(queue.uplink->block_client(), first, index);
    });
  }
  paths_ = session.paths;
  follow_paths();
}

// A queue's requests are in lists that the others' threads use too.
FurtherQueues::~FurtherQueues() {
  for (const auto& queue : queues_) queue->thread->stop();
}

std::vector<EventLoop*> FurtherQueues::loops() const {
  std::vector<EventLoop*> loops;
  loops.reserve(queues_.size());
  for (const auto& queue : queues_) loops.push_back(&queue->thread->loop());
  return loops;
}

std::shared_ptr<Disk> FurtherQueues::queue_on(const EventLoop& loop) const {
  for (const auto& queue : queues_) {
    if (&queue->thread->loop() == &loop) return queue->disk;
  }
  return nullptr;
}

std::vector<QueueInfo> FurtherQueues::describe() const {
  std::vector<QueueInfo> infos;
  infos.reserve(queues_.size());
  for (const auto& queue : queues_)
    infos.push_back({queue->session_name, queue->disk->is_joined(), queue->disk->requests()});
  return infos;
}

void FurtherQueues::follow_paths() {
  std::vector<std::string> wanted = uplink_.wanted_paths();
  if (wanted == paths_ && uplink_.session().policy() == policy_) return;
  paths_ = std::move(wanted);
  policy_ = uplink_.session().policy();
  for (const auto& queue : queues_) {
    queue->thread->loop().post(
        [&one = *queue, uris = paths_, policy = policy_, tls = uplink_.tls()] {
          one.uplink->session().set_tls(tls);
          one.use_paths(uris, policy);
        });
  }
}

void FurtherQueues::Queue::use_paths(const std::vector<std::string>& uris, Policy policy) const {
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

void FurtherQueues::catch_up() {
  for (const auto& queue : queues_) run_on(queue->thread->loop(), [] {});
}

void FurtherQueues::close_sessions() {
  for (const auto& queue : queues_)
    queue->thread->loop().post([&session = queue->uplink->session()] { session.close(); });
}

}  // namespace farblk
