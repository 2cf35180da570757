#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

namespace farblk::nbd {

// Keeps a departed connection's writes from landing on top of newer ones: while it stands in the
// gate, no other connection to the same storage starts a write. Shared by all threads; while nobody
// stands in it, passing costs one load.
class WriteGate {
 public:
  // One connection's side of the gate.
  class Pass {
   public:
    // `retry` is called on any thread, with the gate locked, after may_write() has said no.
    Pass(WriteGate& gate, std::function<void()> retry) : gate_(gate), retry_(std::move(retry)) {}
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

    bool may_write() { return !gate_.blocked_.load() || is_first_or_wait(); }
    // Writes that have started cannot wait for anyone, so their connection goes to the front.
    void block_others(bool has_started_writes);
    void unblock_others();

   private:
    bool is_first_or_wait();

    WriteGate& gate_;
    std::function<void()> retry_;
    bool is_blocking_ = false;
  };

 private:
  std::atomic<bool> blocked_ = false;
  std::mutex mutex_;
  std::deque<const Pass*> blockers_;
  std::vector<const Pass*> waiters_;
};

}  // namespace farblk::nbd
