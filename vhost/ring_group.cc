#include "vhost/ring_group.h"

#include "core/loop/worker.h"

namespace farblk::vhost {

RingGroup::RingGroup(SystemLoop& own_loop, std::shared_ptr<GatedDisk> view,
                     DiskDescription description, const std::string& mapping_name,
                     Queue::Events events)
    : loop(own_loop),
      disk(std::move(description)),
      requests(loop, std::move(view), memory, disk, mapping_name),
      events_(std::move(events)) {}

void RingGroup::run(const std::function<void()>& work) {
  run_on(loop, [&] {
    try {
      work();
    } catch (const Error&) {
      stop({});
      throw;
    }
  });
}

Queue& RingGroup::queue_at(std::uint32_t index) {
  if (has_stopped_) violation("a ring has failed");
  std::shared_ptr<Queue>& queue = queues_[index];
  if (!queue) {
    const auto on_failed = [this](const Error& error) {
      stop({});
      events_.failed(error);
    };
    queue = std::make_shared<Queue>(loop, memory, requests,
                                    Queue::Events{.drained = events_.drained, .failed = on_failed});
  }
  return *queue;
}

void RingGroup::locate_rings() {
  for (const auto& [index, queue] : queues_) queue->locate();
}

bool RingGroup::drain() {
  bool is_drained = true;
  for (const auto& [index, queue] : queues_) is_drained = queue->drain() && is_drained;
  return is_drained;
}

void RingGroup::stop(std::function<void()> closed) {
  has_stopped_ = true;
  requests.close(std::move(closed));
  for (auto& [index, queue] : std::exchange(queues_, {})) {
    queue->abandon();
    loop.dispose(std::move(queue));
  }
  memory = {};
  inflight = {};
}

}  // namespace farblk::vhost
