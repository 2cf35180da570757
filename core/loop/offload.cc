#include "core/loop/offload.h"

#include <mutex>
#include <optional>

#include "core/log_audience.h"

namespace farblk {

// What the loop and the helper thread share about one piece of work.
struct Offloader::Errand : std::enable_shared_from_this<Errand> {
  void run() {
    const log::AudienceScope scope(audience);
    try {
      if (is_wanted()) work();
    } catch (const Error& error) {
      failure = error;
    } catch (const std::exception& error) {
      failure = Error(EIO, "unexpected failure", error.what());
    }
    work = nullptr;
    report();
  }

  bool is_wanted() {
    const std::lock_guard lock(mutex);
    return owner != nullptr;
  }

  void report() {
    // The lock keeps the owner, and so its loop, alive until the message is posted.
    const std::lock_guard lock(mutex);
    if (owner == nullptr) return;
    owner->loop_.post([self = shared_from_this()] {
      if (self->owner != nullptr) self->owner->finish(self);
    });
  }

  const log::Audience audience = log::current_audience();
  std::mutex mutex;
  Offloader* owner = nullptr;  // Null once it is cancelled. Only the loop's thread changes it.
  std::function<void()> work;
  std::optional<Error> failure;
};

void Offloader::offload(std::function<void()> work, Done done) {
  const auto errand = std::make_shared<Errand>();
  errand->owner = this;
  errand->work = std::move(work);
  pending_.emplace(errand, std::move(done));
  try {
    loop_.run_aside(*helpers_, [errand] { errand->run(); });
  } catch (const Error& no_thread) {
    errand->failure = no_thread;
    errand->report();
  }
}

void Offloader::finish(const std::shared_ptr<Errand>& errand) {
  const Done done = std::move(pending_.extract(errand).mapped());  // It may destroy us.
  const log::AudienceScope scope(errand->audience);
  done(errand->failure ? &*errand->failure : nullptr);
}

void Offloader::cancel() {
  if (pending_.empty()) return;
  std::exchange(stop_, {}).request_stop();
  for (const auto& [errand, done] : std::exchange(pending_, {})) {
    const std::lock_guard lock(errand->mutex);
    errand->owner = nullptr;
  }
}

}  // namespace farblk
