#include "nvme/worker_queue.h"

#include "core/log.h"

namespace farblk::nvme {

void WorkerQueue::start(IoQueue::Setup setup, std::shared_ptr<Namespace> disk) {
  worker_.post([self = shared_from_this(), own = std::make_shared<IoQueue::Setup>(std::move(setup)),
                disk = std::move(disk)] {
    const auto ended = own->ended;
    const std::string label = own->queue.label;
    own->ended = [weak = std::weak_ptr(self), &worker = self->worker_, ended] {
      worker.post([weak, ended] {
        if (const auto alive = weak.lock()) alive->queue_.reset();
        ended();
      });
    };
    try {
      own->disk = disk->open(self->worker_);
      self->queue_ = std::make_unique<IoQueue>(self->worker_, std::move(*own));
    } catch (const Error& error) {
      log::warning("dropped {}: {}", label, error.what());
      ended();
    }
  });
}

void WorkerQueue::close() {
  worker_.post([self = shared_from_this()] {
    if (self->queue_) self->queue_->close();
  });
}

}  // namespace farblk::nvme
