#include "core/loop/poller.h"

#include <sys/epoll.h>

#include <array>
#include <span>

#include "core/loop/system_loop.h"

namespace farblk {

Watcher::Watcher(SystemLoop& loop, std::function<void(int)> ready)
    : poller_(loop.poller()), ready_(std::move(ready)) {}

void FdWatcher::watch(int fd, unsigned events) {
  if (is_linked() && fd == fd_ && events == wanted_) return;
  if (fd != fd_) cancel();
  const bool is_same = std::exchange(fd_, fd) == fd;
  wanted_ = events;
  found_ = 0;
  if (fd < 0) {
    found_ = EPOLLERR;
    return poller_.ready_.push_back(*this);
  }
  poller_.entry_of(fd).waiting.push_back(*this);
  poller_.arm(fd, is_same);
}

void FdWatcher::cancel() {
  const bool is_armed = is_linked() && found_ == 0;
  unlink();
  if (!is_armed) return;
  const Poller::Entry& entry = poller_.entry_of(fd_);
  if (entry.waiting.empty() && entry.edge == nullptr) poller_.withdraw(fd_);
}

void EdgeWatcher::watch(int fd, unsigned events) {
  if (fd != fd_) cancel();
  if (!poller_.enrol(fd, events | EPOLLET, fd == fd_)) {
    throw Error(errno, "cannot watch a descriptor", {},
                errno == ENOSPC ? "raise the fs.epoll.max_user_watches setting" : "");
  }
  fd_ = fd;
  poller_.entry_of(fd).edge = this;
}

void EdgeWatcher::cancel() {
  unlink();
  found_ = 0;
  if (fd_ < 0) return;
  poller_.entry_of(fd_).edge = nullptr;
  poller_.withdraw(std::exchange(fd_, -1));
}

void EdgeWatcher::report_next_turn() {
  if (!is_linked()) poller_.ready_.push_back(*this);
}

Poller::Poller() : epoll_(epoll_create1(EPOLL_CLOEXEC)) {
  if (!epoll_) throw Error(errno, "cannot create an event loop");
}

Poller::Entry& Poller::entry_of(int fd) {
  while (entries_.size() <= static_cast<std::size_t>(fd)) entries_.emplace_back();
  return entries_[fd];
}

// A watch that has fired stays in epoll, switched off, until its descriptor is closed.
bool Poller::enrol(int fd, unsigned events, bool is_likely_known) {
  epoll_event event{.events = events, .data = {}};
  event.data.u64 = std::uint64_t{++entry_of(fd).serial} << 32 | static_cast<std::uint32_t>(fd);
  const auto change = [&](bool is_known) {
    return epoll_ctl(epoll_.get(), is_known ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd, &event) == 0;
  };
  return change(is_likely_known) ||
         ((errno == ENOENT || errno == EEXIST) && change(!is_likely_known));
}

void Poller::withdraw(int fd) {
  ++entry_of(fd).serial;
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void Poller::arm(int fd, bool is_likely_known) {
  unsigned events = EPOLLONESHOT;
  for (const Watcher& watcher : entry_of(fd).waiting) events |= watcher.wanted_;
  if (!enrol(fd, events, is_likely_known)) on_event(fd, EPOLLERR);
}

void Poller::on_event(int fd, unsigned events) {
  Entry& entry = entries_[fd];
  if (entry.edge != nullptr) {
    entry.edge->found_ |= events;
    return entry.edge->report_next_turn();
  }
  entry.waiting.for_each([&](Watcher& watcher) {
    watcher.found_ = events & (watcher.wanted_ | EPOLLERR | EPOLLHUP);
    if (watcher.found_ != 0) ready_.push_back(watcher);
  });
  if (!entry.waiting.empty()) arm(fd, true);
}

void Poller::collect(bool may_sleep) {
  constexpr int kAtOnce = 128;
  std::array<epoll_event, kAtOnce> events;
  for (bool is_first = true;; is_first = false) {
    const int count =
        epoll_wait(epoll_.get(), events.data(), kAtOnce, may_sleep && is_first ? -1 : 0);
    FARBLK_CHECK(count >= 0 || errno == EINTR);
    if (count < 0) return;
    bool has_news = false;
    for (const epoll_event& event : std::span(events).first(count)) {
      const auto fd = static_cast<int>(event.data.u64 & UINT32_MAX);
      const Entry& entry = entries_[fd];
      if (entry.serial != event.data.u64 >> 32) continue;
      has_news = has_news || entry.edge == nullptr || !entry.edge->is_linked();
      on_event(fd, event.events);
    }
    if (count < kAtOnce || !has_news) return;
  }
}

void Poller::report() {
  List<Watcher> due;
  due.splice(ready_);
  while (Watcher* watcher = due.pop_front())
    watcher->ready_(static_cast<int>(std::exchange(watcher->found_, 0)));
}

}  // namespace farblk
