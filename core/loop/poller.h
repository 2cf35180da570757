// Tells which descriptors are ready. It uses epoll, which belongs to no thread, so that a loop can
// move to another thread at any time. io_uring ends a request only on the thread that made it.
#pragma once

#include <deque>
#include <functional>

#include "core/fd.h"
#include "core/list.h"

namespace farblk {

class Poller;
class SystemLoop;

// What both kinds of watcher share. `ready` gets poll events, from the loop. End the watch before
// closing the descriptor.
class Watcher : public ListNode {
 protected:
  Watcher(SystemLoop& loop, std::function<void(int events)> ready);
  ~Watcher() = default;

  friend Poller;
  Poller& poller_;
  std::function<void(int)> ready_;
  int fd_ = -1;
  unsigned wanted_ = 0, found_ = 0;
};

// Reports once per watch() that a descriptor is ready. Several may watch the same one.
class FdWatcher : public Watcher {
 public:
  FdWatcher(SystemLoop& loop, std::function<void(int events)> ready)
      : Watcher(loop, std::move(ready)) {}
  ~FdWatcher() { cancel(); }

  void watch(int fd, unsigned events);  // Replaces an earlier watch.
  void cancel();
};

// Reports each time that a descriptor has news, which costs no system call. It says nothing about
// what was left unread. It must be the descriptor's only watcher.
class EdgeWatcher : public Watcher {
 public:
  EdgeWatcher(SystemLoop& loop, std::function<void(int events)> ready)
      : Watcher(loop, std::move(ready)) {}
  ~EdgeWatcher() { cancel(); }

  void watch(int fd, unsigned events);  // What is ready now counts as news. Throws an Error.
  void cancel();
  bool is_watching(int fd) const { return fd_ == fd; }
  void report_next_turn();  // With no events, unless there is news too.
};

class Poller {
 public:
  Poller();

  // Finds all that is ready. With `may_sleep`, it waits for the first, or for a signal.
  void collect(bool may_sleep);
  bool has_reports() const { return !ready_.empty(); }
  void report();  // Calls the watchers that were found so far.

 private:
  friend FdWatcher;
  friend EdgeWatcher;

  struct Entry {
    // A descriptor that is closed while a copy stays open cannot be taken out of epoll. This tells
    // its events from those of the next one with that number.
    std::uint32_t serial = 0;
    List<Watcher> waiting;
    EdgeWatcher* edge = nullptr;
  };

  Entry& entry_of(int fd);
  bool enrol(int fd, unsigned events, bool is_likely_known);
  void withdraw(int fd);
  void arm(int fd, bool is_likely_known);
  void on_event(int fd, unsigned events);

  Fd epoll_;
  std::deque<Entry> entries_;  // By descriptor.
  List<Watcher> ready_;
};

}  // namespace farblk
