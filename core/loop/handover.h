#pragma once

#include <mutex>

#include "core/log_audience.h"
#include "core/loop/event_loop.h"

namespace farblk {

// Passes batches of list items from any thread to a loop, with one wake-up per batch and no
// allocation. Destroy it only once all that was sent has been received.
template <class T>
class Handover {
 public:
  Handover(EventLoop& receiver, std::function<void(T&)> receive)
      : receiver_(receiver), receive_(std::move(receive)) {}

  // Empties `batch`.
  void send(List<T>& batch) {
    const std::lock_guard lock(mutex_);
    if (sent_.empty() && !batch.empty()) {
      const log::AudienceScope scope(log::Audience::nobody);  // Others' items may join these.
      receiver_.post([this] { collect(); });
    }
    sent_.splice(batch);
  }
  void send(T& item) {
    List<T> batch;
    batch.push_back(item);
    send(batch);
  }

 private:
  void collect() {
    List<T> arrived;
    {
      const std::lock_guard lock(mutex_);
      arrived.splice(sent_);
    }
    while (T* item = arrived.pop_front()) receive_(*item);
  }

  EventLoop& receiver_;
  std::function<void(T&)> receive_;
  std::mutex mutex_;
  List<T> sent_;
};

}  // namespace farblk
