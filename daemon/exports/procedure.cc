#include "daemon/exports/procedure.h"

#include "core/log.h"

namespace farblk {

Procedure::Procedure(EventLoop& loop, std::string action)
    : loop_(loop),
      action_(std::move(action)),
      next_poll_(loop, [this] { poll_(); }),
      offloader_(loop, 1) {}

Procedure::Step Procedure::here(Work work) {
  return [work = std::move(work)](const Done& next) {
    work();
    next(nullptr);
  };
}

Procedure::Step Procedure::aside(Work work) {
  return [this, work = std::move(work)](const Done& next) { offloader_.offload(work, next); };
}

void Procedure::then(Work work) { steps_.push_back(here(std::move(work))); }
void Procedure::then_await(Step start) { steps_.push_back(std::move(start)); }
void Procedure::then_aside(Work work) { steps_.push_back(aside(std::move(work))); }

Procedure::Step Procedure::waiting_for(std::function<bool()> condition, Duration limit) {
  return [this, condition = std::move(condition), limit](const Done& next) {
    poll_ = [this, condition, next, end = loop_.now() + limit] {
      if (condition() || loop_.now() >= end) return next(nullptr);
      next_poll_.start(std::chrono::milliseconds(5));
    };
    poll_();
  };
}

void Procedure::then_wait_for(std::function<bool()> condition, Duration limit) {
  then_await(waiting_for(std::move(condition), limit));
}

void Procedure::on_failure_await(Step start) {
  then([this, step = std::move(start)] { undoing_.push_front(step); });
}

void Procedure::on_failure(Work work) { on_failure_await(here(std::move(work))); }
void Procedure::on_failure_aside(Work work) { on_failure_await(aside(std::move(work))); }

void Procedure::on_failure_wait_for(std::function<bool()> condition, Duration limit) {
  on_failure_await(waiting_for(std::move(condition), limit));
}

void Procedure::run(Done done) {
  done_ = std::move(done);
  go_on(nullptr);
}

// Each step starts in a turn of its own, so that none is on the stack of the one before.
void Procedure::go_on(const Error* error) {
  const log::AudienceScope scope(audience_);
  if (error != nullptr && failure_) {
    log::error("{}, nor undo the attempt: {}", action_, error->what());
  } else if (error != nullptr) {
    failure_.emplace(error->code(), action_, error->what());
    steps_ = std::move(undoing_);
  }
  loop_.post(lifeline_.guard([this] { take_next_step(); }));
}

void Procedure::take_next_step() {
  if (steps_.empty()) {
    const std::optional<Error> failure = std::move(failure_);
    return std::exchange(done_, {})(failure ? &*failure : nullptr);
  }
  const Step step = std::move(steps_.front());
  steps_.pop_front();
  try {
    step(lifeline_.guard([this](const Error* result) { go_on(result); }));
  } catch (const Error& thrown) {
    go_on(&thrown);
  }
}

}  // namespace farblk
