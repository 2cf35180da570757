#pragma once

#include <memory>

#include "core/loop/event_loop.h"

namespace farblk {

// For a callback that may come after the object that it is for has gone. The object has a Lifeline
// as a member, and what that has guarded does nothing once it is destroyed or cut.
//
// Guarded work must run on the object's own thread. Any thread may guard it, as long as the
// lifeline exists and is not being cut.
class Lifeline {
 public:
  // For the rare callback that has something to do in either case.
  class Watch {
   public:
    bool holds() const { return !token_.expired(); }

   private:
    friend Lifeline;
    std::weak_ptr<void> token_;
  };

  Lifeline() = default;
  Lifeline(const Lifeline&) = delete;
  Lifeline& operator=(const Lifeline&) = delete;

  void cut() { token_ = std::make_shared<char>(); }  // What is guarded afterwards holds again.

  Watch watch() const {
    Watch watch;
    watch.token_ = token_;
    return watch;
  }

  template <class Work>
  auto guard(Work work) const {
    return [watch = watch(), work = std::move(work)](auto&&... arguments) {
      if (watch.holds()) work(std::forward<decltype(arguments)>(arguments)...);
    };
  }

  // The result is for any thread, also after the object's end. It passes its arguments by value to
  // `work` on the object's `loop`.
  template <class Work>
  auto guard_on(Loop& loop, Work work) const {
    return [&loop, guarded = guard(std::move(work))](auto... arguments) {
      loop.post([guarded, ... values = std::move(arguments)] { guarded(values...); });
    };
  }

 private:
  std::shared_ptr<void> token_ = std::make_shared<char>();
};

}  // namespace farblk
