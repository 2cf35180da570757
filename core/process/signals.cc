#include "core/process/signals.h"

#include <poll.h>
#include <sys/signalfd.h>

#include <csignal>

namespace farblk {

SignalWatcher::SignalWatcher(SystemLoop& loop, std::initializer_list<int> signals,
                             std::function<void(int)> received)
    : received_(std::move(received)), watcher_(loop, [this](int) { take_one(); }) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : signals) sigaddset(&set, number);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  (void)std::signal(SIGPIPE, SIG_IGN);
  queue_.reset(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!queue_) throw Error(errno, "cannot watch for signals");
  watcher_.watch(queue_.get(), POLLIN);
}

void SignalWatcher::take_one() {
  signalfd_siginfo signal{};
  const bool taken = read(queue_.get(), &signal, sizeof signal) == sizeof signal;
  watcher_.watch(queue_.get(), POLLIN);
  if (taken) received_(static_cast<int>(signal.ssi_signo));
}

}  // namespace farblk
