// Carries a file's cached pages to a socket by reference, so that nothing is copied on the way.
//
// Until the peer has received them, a write to the file still changes them. To the peer, such a
// write has overlapped its read, so either outcome is right. But the data must not have a checksum,
// and a peer on this kernel gets the pages themselves, which it can keep for as long as it likes.
#pragma once

#include <cstdint>
#include <memory>

#include "core/fd.h"

namespace farblk {

class PagePipe {
 public:
  static constexpr std::size_t kCapacity = 1 << 20;

  // Null if the process has its share of them, or the system refuses.
  static std::unique_ptr<PagePipe> make();
  PagePipe(const PagePipe&) = delete;
  PagePipe& operator=(const PagePipe&) = delete;
  ~PagePipe();

  // For an empty pipe. It may block. Returns whether it has all of the range; if not, it is spoilt.
  bool fill(int file, std::uint64_t offset, std::size_t length);
  // Does not block. Returns the count, or a negative errno value. SIGPIPE must be ignored.
  int send_to(int socket);

  bool is_loaded() const { return held_ != 0 && !is_spoilt_; }
  bool is_reusable() const { return held_ == 0 && !is_spoilt_; }
  std::size_t held() const { return held_; }

 private:
  PagePipe();

  Fd exit_, entry_;
  std::size_t held_ = 0;
  bool is_spoilt_ = false;
};

}  // namespace farblk
