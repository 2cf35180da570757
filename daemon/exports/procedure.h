#pragma once

#include <deque>

#include "core/log_audience.h"
#include "core/loop/lifeline.h"
#include "core/loop/offload.h"

namespace farblk {

// The steps of one operator's command, which run in order until one fails. Destroying it cancels
// the rest. It has a helper thread of its own, so one that hangs holds up no other.
class Procedure {
 public:
  using Work = std::function<void()>;

  // `action`, such as "cannot add the export a", starts the message of a failure.
  Procedure(EventLoop& loop, std::string action);

  // Any step may throw an Error.
  void then(Work work);
  void then_await(std::function<void(const Done& next)> start);
  void then_aside(Work work);  // On the helper thread, so it must own all that it touches.
  // Goes on after `limit` in any case.
  void then_wait_for(std::function<bool()> condition, Duration limit);
  // After a failure of any later step, before it is reported. The last to be added runs first.
  void on_failure(Work work);
  void on_failure_aside(Work work);
  void on_failure_await(std::function<void(const Done& next)> start);
  void on_failure_wait_for(std::function<bool()> condition, Duration limit);
  const Error* failure() const { return failure_ ? &*failure_ : nullptr; }  // For those steps.

  void run(Done done);  // `done` is called from the loop, and may destroy the procedure.

 private:
  using Step = std::function<void(const Done& next)>;

  Step here(Work work);
  Step aside(Work work);
  Step waiting_for(std::function<bool()> condition, Duration limit);
  void go_on(const Error* error);
  void take_next_step();

  EventLoop& loop_;
  std::string action_;
  log::Audience audience_ = log::current_audience();
  std::deque<Step> steps_, undoing_;
  std::optional<Error> failure_;
  Done done_;
  std::function<void()> poll_;
  Timer next_poll_;
  Offloader offloader_;
  Lifeline lifeline_;
};

}  // namespace farblk
