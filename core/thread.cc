#include "core/thread.h"

#include <pthread.h>

#include <csignal>
#include <system_error>

#include "farblk/error.h"

namespace farblk {

void name_this_thread(const std::string& name) {
  constexpr std::size_t kLongestName = 15;
  pthread_setname_np(pthread_self(), name.substr(0, kLongestName).c_str());
}

std::thread start_thread(const std::string& name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);  // The new thread inherits the mask.
  std::thread thread;
  int failure = 0;
  try {
    thread = std::thread([name, body = std::move(body)] {
      name_this_thread(name);
      body();
    });
  } catch (const std::system_error& error) {
    failure = error.code().value();
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure != 0) throw Error(failure, "cannot start a thread", {}, "raise the limit on tasks");
  return thread;
}

}  // namespace farblk
