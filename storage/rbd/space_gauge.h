// Measures what an image takes of its pool, and what the pool has left.
#pragma once

#include <mutex>

#include "storage/rbd/connection.h"
#include "storage/storage.h"

namespace farblk::rbd {

class SpaceGauge {
 public:
  // Any helper thread. It repeats its last answer for as long as another would be wasteful.
  std::optional<Space> measure(const Connection& connection);

 private:
  std::mutex mutex_;
  std::optional<Space> last_;
  std::chrono::steady_clock::time_point next_;
};

}  // namespace farblk::rbd
