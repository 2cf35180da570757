// How a loop gets anything done that may wait: on a disk, a filesystem, a name or another process.
#pragma once

#include <map>
#include <stop_token>

#include "core/loop/event_loop.h"
#include "core/loop/helpers.h"

namespace farblk {

// Gets null, or why the work failed.
using Done = std::function<void(const Error*)>;

// Belongs to one loop. Destroying it cancels all its work, and waits for none.
class Offloader {
 public:
  Offloader(EventLoop& loop, std::shared_ptr<Helpers> helpers)
      : loop_(loop), helpers_(std::move(helpers)) {}
  // With a share of threads of its own.
  Offloader(EventLoop& loop, std::size_t most_threads)
      : Offloader(loop, std::make_shared<Helpers>(most_threads)) {}
  Offloader(const Offloader&) = delete;
  Offloader& operator=(const Offloader&) = delete;
  ~Offloader() { cancel(); }

  // Runs `work` on a helper thread and destroys it there. Then runs `done` on the loop, with what
  // `work` threw. `work` may outlive the caller, so it must own all that it touches.
  void offload(std::function<void()> work, Done done);

  // The same for work with a result. `done` gets that and null, or an empty one and the failure.
  template <class Work, class Receive>
  void fetch(Work work, Receive done) {
    const auto result = std::make_shared<decltype(work())>();
    offload([result, work = std::move(work)] { *result = work(); },
            [result, done = std::move(done)](const Error* error) mutable {
              done(std::move(*result), error);
            });
  }

  // Work that has not started never does, and no `done` is called. A system call cannot be taken
  // back, so work that is running goes on unseen; it may watch cancellation() to end sooner.
  void cancel();
  std::stop_token cancellation() const { return stop_.get_token(); }
  bool is_idle() const { return pending_.empty(); }

 private:
  struct Errand;
  void finish(const std::shared_ptr<Errand>& errand);

  EventLoop& loop_;
  std::shared_ptr<Helpers> helpers_;
  std::stop_source stop_;
  std::map<std::shared_ptr<Errand>, Done> pending_;
};

}  // namespace farblk
