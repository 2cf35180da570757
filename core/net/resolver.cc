#include "core/net/resolver.h"

#include <poll.h>
#include <sys/eventfd.h>

namespace farblk {

struct Resolver::Lookup {
  Fd finished{eventfd(0, EFD_CLOEXEC)};
  std::mutex mutex;
  std::vector<SocketAddress> addresses;
  std::optional<Error> error;

  void run(const std::string& host, std::uint16_t port) {
    const std::lock_guard lock(mutex);
    try {
      addresses = resolve(host, port);
    } catch (const Error& failure) {
      error = failure;
    }
    eventfd_write(finished.get(), 1);
  }
};

Resolver::Resolver(UringLoop& loop, const std::string& host, std::uint16_t port, Done done)
    : lookup_(std::make_shared<Lookup>()),
      done_(std::move(done)),
      watcher_(loop, [this](int) { finish(); }) {
  if (!lookup_->finished) throw Error(errno, "cannot resolve " + host);
  watcher_.watch(lookup_->finished.get(), POLLIN);
  if (is_numeric_host(host)) {
    lookup_->run(host, port);
    return;
  }
  try {
    std::thread([lookup = lookup_, host, port] { lookup->run(host, port); }).detach();
  } catch (const std::system_error& failure) {
    throw Error(failure.code().value(), "cannot start a thread to resolve " + host);
  }
}

void Resolver::finish() {
  const auto lookup = lookup_;
  const Done done = std::move(done_);
  const std::lock_guard lock(lookup->mutex);
  done(std::move(lookup->addresses), lookup->error ? &*lookup->error : nullptr);
}

}  // namespace farblk
