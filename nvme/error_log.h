#pragma once

#include <deque>
#include <mutex>
#include <vector>

#include "nvme/wire.h"

namespace farblk::nvme {

// The latest commands of a controller that have failed. Any thread.
class ErrorLog {
 public:
  static constexpr std::size_t kEntries = 64;

  void add(std::uint16_t queue, const Submission& command, Status status);
  std::vector<std::byte> page() const;  // The newest comes first.
  std::uint64_t count() const;

 private:
  mutable std::mutex mutex_;
  std::deque<nvme_error_log_page> entries_;
  std::uint64_t count_ = 0;
};

}  // namespace farblk::nvme
