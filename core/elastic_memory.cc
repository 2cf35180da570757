#include "core/elastic_memory.h"

#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "core/memory.h"
#include "core/thread.h"

namespace farblk {

void make_resident(Bytes bytes) { madvise(bytes.data(), bytes.size(), MADV_POPULATE_WRITE); }

// Not a helper thread, since starting one takes memory too.
class ElasticMemory::Fetcher {
 public:
  static Fetcher& get() {
    static auto* const fetcher = [] {  // Never destroyed: its thread runs on during exit.
      auto made = std::make_unique<Fetcher>();
      start_thread("farblk-memory", [self = made.get()] { self->run(); }).detach();
      return made.release();
    }();
    return *fetcher;
  }

  std::mutex mutex;
  std::condition_variable has_work, has_fetched;
  List<ElasticMemory> wanting;
  const ElasticMemory* current = nullptr;

 private:
  [[noreturn]] void run() {
    constexpr std::size_t kStep = 512 << 10;
    // It locks the address space while it waits for a page, so it must not wait for a write.
    prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0);
    std::unique_lock lock(mutex);
    for (;;) {
      has_work.wait(lock, [this] { return !wanting.empty(); });
      ElasticMemory& one = wanting.front();
      current = &one;
      const Bytes step =
          one.memory_.subspan(one.resident_, std::min(kStep, one.wanted_ - one.resident_));
      lock.unlock();
      make_resident(step);
      lock.lock();
      current = nullptr;
      one.resident_ += step.size();
      one.is_overdue_ = false;
      one.resident_ < one.wanted_ ? wanting.push_back(one) : one.unlink();
      has_fetched.notify_all();
    }
  }
};

ElasticMemory::ElasticMemory(Bytes memory)
    : memory_(memory), resident_(std::min(kReserve, memory.size())), wanted_(resident_.load()) {
  make_resident(memory.first(resident_));
  Fetcher::get();
}

ElasticMemory::~ElasticMemory() {
  Fetcher& fetcher = Fetcher::get();
  std::unique_lock lock(fetcher.mutex);
  wanted_ = 0;
  fetcher.has_fetched.wait(lock, [&] { return fetcher.current != this; });
  unlink();
}

std::size_t ElasticMemory::with_headroom(std::size_t size) const {
  const std::size_t whole_reserves = (size + std::min(size, 2 * kReserve)) / kReserve + 1;
  return std::min(whole_reserves * kReserve, memory_.size());
}

bool ElasticMemory::reach(std::size_t size) {
  // Two threads may race here. At worst, a few pages are given back and fetched again.
  if (size > most_reached_.load(std::memory_order_relaxed)) most_reached_ = size;
  const std::size_t wanted = with_headroom(size);
  if (size <= resident_ && wanted <= wanted_) return true;
  Fetcher& fetcher = Fetcher::get();
  std::unique_lock lock(fetcher.mutex);
  if (wanted > wanted_) {
    wanted_ = wanted;
    fetcher.wanting.push_back(*this);
    fetcher.has_work.notify_one();
  }
  const auto is_there = [&] { return size <= resident_; };
  if (!is_overdue_) is_overdue_ = !fetcher.has_fetched.wait_for(lock, kPatience, is_there);
  return is_there();
}

void ElasticMemory::shrink(std::size_t in_use) {
  const std::size_t kept = with_headroom(std::max(in_use, most_reached_.exchange(0)));
  if (kept >= resident_) return;
  std::unique_lock lock(Fetcher::get().mutex);
  if (is_linked()) return;
  wanted_ = kept;
  const std::size_t before = resident_.exchange(kept);
  lock.unlock();
  discard_pages(memory_.subspan(kept, before - kept));
}

}  // namespace farblk
