// All queues of a device, spread over the loops of a mapping. It has the calls of a Queue, and
// belongs to the first loop.
#pragma once

#include "block/offer.h"
#include "core/loop/lifeline.h"
#include "ublk/device.h"
#include "ublk/queue.h"

namespace farblk::ublk {

class QueueSet {
 public:
  // `events.fetching` comes when all queues fetch, and `events.lost` once. Throws.
  QueueSet(SystemLoop& loop, const Device& device, const Fd& channel, const Offer& offer,
           Queue::Events events);
  QueueSet(const QueueSet&) = delete;
  QueueSet& operator=(const QueueSet&) = delete;
  ~QueueSet() { destroy_queues(); }

  void hold() { tell_each(&Queue::hold); }
  void fail_everything() { tell_each(&Queue::fail_everything); }
  void close(std::function<void()> closed);
  void close_channel() { tell_each(&Queue::close_channel); }

 private:
  struct Placed {
    SystemLoop* loop = nullptr;
    std::unique_ptr<Queue> queue;
  };

  void add_queue(SystemLoop& loop, Fd channel, std::uint16_t depth, const Offer& offer,
                 const std::function<void()>& on_fetching);
  void tell_each(void (Queue::*action)());
  void destroy_queues();

  EventLoop& loop_;
  Lifeline lifeline_;
  Queue::Events events_;
  std::vector<Placed> queues_;
};

}  // namespace farblk::ublk
