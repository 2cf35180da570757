#pragma once

#include <atomic>
#include <functional>
#include <memory>

namespace farblk {

// Waits for several parts of one job. `done` runs when the Join has gone out of scope and each part
// has reported, on the thread that came last.
class Join {
 public:
  explicit Join(std::function<void()> done) : state_(std::make_shared<State>(std::move(done))) {}
  Join(const Join&) = delete;
  Join& operator=(const Join&) = delete;
  ~Join() { state_->finish_part(); }

  // Call the result once, on any thread.
  std::function<void()> add_part() {
    ++state_->unfinished;
    return [state = state_] { state->finish_part(); };
  }

 private:
  struct State {
    explicit State(std::function<void()> when_done) : done(std::move(when_done)) {}
    void finish_part() {
      if (--unfinished == 0) done();
    }

    std::atomic<std::size_t> unfinished = 1;  // The Join itself is the first part.
    std::function<void()> done;
  };

  std::shared_ptr<State> state_;
};

}  // namespace farblk
