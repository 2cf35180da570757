#pragma once

#include <atomic>

#include "transport/link.h"

namespace farblk {

class ServerPath;

// What a Request handle points to. These are recycled but never freed, so that a stale handle is
// recognised however long it was kept.
struct RequestState : ListNode {
  std::atomic<std::uint64_t> use = 0;  // Goes up when the request ends.
  std::uint64_t served_use = 0;        // What `use` was when the service got it.
  EventLoop* loop = nullptr;
  ServerPath* path = nullptr;  // Null if the server was destroyed under it.
  LinkRequest request;
  std::vector<std::byte> header;

  // True for exactly one caller, on any thread.
  bool end(std::uint64_t expected) { return use.compare_exchange_strong(expected, expected + 1); }
};

// The process's spare ones. These take a lock, so each session keeps its own in between.
RequestState& borrow_request_state();
void return_request_state(RequestState& state);

}  // namespace farblk
