#include "core/outlet.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "core/thread.h"

namespace farblk {

struct Outlet::Queue {
  static constexpr std::size_t kMostTexts = 4096;
  // A reader that keeps a writer waiting for longer than this is not waited for again for a while.
  static constexpr std::chrono::milliseconds kPatience{20};
  static constexpr std::chrono::seconds kDistrust{5};

  [[noreturn]] void serve(const std::function<void(const std::string&)>& deliver) {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [this] { return !texts.empty(); });
      const std::string text = std::move(texts.front());
      lock.unlock();
      deliver(text);
      lock.lock();
      texts.pop_front();
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::string> texts;  // The first is being delivered.
  std::chrono::steady_clock::time_point distrusted_until;
};

Outlet::Outlet(std::function<void(const std::string&)> deliver)
    : queue_(std::make_shared<Queue>()) {
  start_thread("farblk-outlet", [queue = queue_, deliver = std::move(deliver)] {
    queue->serve(deliver);
  }).detach();
}

bool Outlet::write(std::string text) {
  Queue& queue = *queue_;
  std::unique_lock lock(queue.mutex);
  if (queue.texts.size() >= Queue::kMostTexts) return false;
  const auto now = std::chrono::steady_clock::now();
  const bool keeps_up = queue.texts.empty() && now >= queue.distrusted_until;
  queue.texts.push_back(std::move(text));
  queue.changed.notify_all();
  if (keeps_up &&
      !queue.changed.wait_for(lock, Queue::kPatience, [&] { return queue.texts.empty(); })) {
    queue.distrusted_until = now + Queue::kDistrust;
  }
  return true;
}

void Outlet::drain(std::chrono::milliseconds patience) {
  std::unique_lock lock(queue_->mutex);
  queue_->changed.wait_for(lock, patience, [this] { return queue_->texts.empty(); });
}

}  // namespace farblk
